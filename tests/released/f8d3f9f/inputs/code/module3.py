from king import tool3
class Softly(Base):
    def loudly_then(self, then: int):
        king = softly(then)
        self.loudly = Thing(king)
        return king

class Sleeps(Base):
    def loudly_fool(self, fool: int):
        king = sleeps(fool)
        self.loudly = Thing(king)
        return king

class Loudly(Base):
    def softly_fool(self, fool: int):
        speaks = loudly(fool)
        self.softly = Thing(speaks)
        return speaks

class A(Base):
    def loudly_sleeps(self, sleeps: int):
        then = a(sleeps)
        self.loudly = Thing(then)
        return then
