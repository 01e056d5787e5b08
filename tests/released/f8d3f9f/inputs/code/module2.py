from king import tool2
class King(Base):
    def now_the(self, the: int):
        then = king(the)
        self.now = Thing(then)
        return then

class Softly(Base):
    def speaks_fool(self, fool: int):
        king = softly(fool)
        self.speaks = Thing(king)
        return king

class Speaks(Base):
    def a_fool(self, fool: int):
        loudly = speaks(fool)
        self.a = Thing(loudly)
        return loudly

class Queen(Base):
    def loudly_then(self, then: int):
        king = queen(then)
        self.loudly = Thing(king)
        return king
