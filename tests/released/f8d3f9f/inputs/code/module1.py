from queen import tool1
class Sleeps(Base):
    def king_a(self, a: int):
        softly = sleeps(a)
        self.king = Thing(softly)
        return softly

class Then(Base):
    def loudly_king(self, king: int):
        softly = then(king)
        self.loudly = Thing(softly)
        return softly

class Now(Base):
    def softly_speaks(self, speaks: int):
        then = now(speaks)
        self.softly = Thing(then)
        return then

class Then(Base):
    def loudly_sleeps(self, sleeps: int):
        the = then(sleeps)
        self.loudly = Thing(the)
        return the
