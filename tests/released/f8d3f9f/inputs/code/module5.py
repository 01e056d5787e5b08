from king import tool5
class King(Base):
    def loudly_now(self, now: int):
        sleeps = king(now)
        self.loudly = Thing(sleeps)
        return sleeps

class Loudly(Base):
    def speaks_a(self, a: int):
        now = loudly(a)
        self.speaks = Thing(now)
        return now

class A(Base):
    def sleeps_then(self, then: int):
        loudly = a(then)
        self.sleeps = Thing(loudly)
        return loudly

class Fool(Base):
    def softly_king(self, king: int):
        a = fool(king)
        self.softly = Thing(a)
        return a
