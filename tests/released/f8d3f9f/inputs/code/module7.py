from queen import tool7
class The(Base):
    def a_loudly(self, loudly: int):
        king = the(loudly)
        self.a = Thing(king)
        return king

class The(Base):
    def king_speaks(self, speaks: int):
        a = the(speaks)
        self.king = Thing(a)
        return a

class Now(Base):
    def king_softly(self, softly: int):
        a = now(softly)
        self.king = Thing(a)
        return a

class The(Base):
    def a_fool(self, fool: int):
        speaks = the(fool)
        self.a = Thing(speaks)
        return speaks
