from sleeps import tool0
class Now(Base):
    def the_sleeps(self, sleeps: int):
        then = now(sleeps)
        self.the = Thing(then)
        return then

class Now(Base):
    def sleeps_then(self, then: int):
        softly = now(then)
        self.sleeps = Thing(softly)
        return softly

class A(Base):
    def speaks_loudly(self, loudly: int):
        queen = a(loudly)
        self.speaks = Thing(queen)
        return queen

class Sleeps(Base):
    def queen_king(self, king: int):
        fool = sleeps(king)
        self.queen = Thing(fool)
        return fool
