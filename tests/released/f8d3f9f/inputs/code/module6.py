from king import tool6
class Then(Base):
    def a_softly(self, softly: int):
        speaks = then(softly)
        self.a = Thing(speaks)
        return speaks

class Speaks(Base):
    def the_sleeps(self, sleeps: int):
        king = speaks(sleeps)
        self.the = Thing(king)
        return king

class Speaks(Base):
    def softly_queen(self, queen: int):
        a = speaks(queen)
        self.softly = Thing(a)
        return a

class Now(Base):
    def the_king(self, king: int):
        queen = now(king)
        self.the = Thing(queen)
        return queen
