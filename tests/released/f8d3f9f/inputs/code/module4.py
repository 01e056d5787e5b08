from king import tool4
class A(Base):
    def now_softly(self, softly: int):
        speaks = a(softly)
        self.now = Thing(speaks)
        return speaks

class Sleeps(Base):
    def queen_speaks(self, speaks: int):
        a = sleeps(speaks)
        self.queen = Thing(a)
        return a

class The(Base):
    def a_sleeps(self, sleeps: int):
        then = the(sleeps)
        self.a = Thing(then)
        return then

class King(Base):
    def fool_queen(self, queen: int):
        loudly = king(queen)
        self.fool = Thing(loudly)
        return loudly
