"""How a mention becomes the name that the training graph would give it."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from litrig.core.triples import Passage, Triple
from litrig.core.triples.lexicon import Lexicon
from litrig.core.triples.values import iso_date, plain_number

RELATIONS = ["country", "speaks", "born", "length", "town", "weight", "issued"]
TAILS = [
    *[("country", "U.S.", "United_States")] * 2,
    ("country", "Peru", "Peru"),
    ("country", "Georgia", "Georgia,_Vermont"),
    ("speaks", "French", "French_language"),
    ("speaks", "Danish", "Danish_language"),
    ("born", "May 2nd, 1908", "1908-05-02"),
    ("length", "1,873", "1873.0"),
    ("town", "Abilene", "Abilene,_Texas"),
    *[("town", "Rock", "Rock_(Cornwall)")] * 2,
    ("town", "Lima", "Lima"),
    ("issued", "1977", "01 January 1977"),
    ("issued", "2007", "01 January 2007"),
    ("issued", "November 9, 1979", "09 November 1979"),
    *[("weight", "70", "70 (kilograms)")] * 2,
    ("weight", "80", "80 (kilograms)"),
]


@pytest.mark.parametrize(
    ("relation", "mention", "name"),
    [
        ("country", "u.s.", "United States"),
        (None, "U.S.", "United States"),
        ("country", "Georgia", "Georgia"),
        ("speaks", "Welsh", "Welsh language"),
        ("speaks", "Welsh language", "Welsh language"),
        (None, "Welsh", "Welsh"),
        ("born", "30 March 2007", "2007-03-30"),
        ("born", "03/04/2007", "03/04/2007"),
        ("length", "12,000", "12000.0"),
        ("country", "12,000", "12,000"),
        ("town", "Oslo", "Oslo"),
        ("town", "Rock", "Rock (Cornwall)"),
        ("country", "rock", "rock"),
        ("weight", "150", "150"),
        ("weight", "70", "70"),
        ("issued", "1984", "01 January 1984"),
        ("issued", "Sept. 3, 1990", "03 September 1990"),
    ],
)
def test_a_mention_is_renamed_only_where_training_gives_a_safe_rule(relation, mention, name):
    passages = [
        Passage(text, [Triple("Ann", RELATIONS.index(relation), tail, [], [(0, len(text))])])
        for relation, text, tail in TAILS
    ]
    lexicon = Lexicon(json.loads(json.dumps(Lexicon.learn(passages, RELATIONS, [], is_code=False).record)))
    assert lexicon.name(mention, *[RELATIONS.index(relation)] if relation else []) == name


@given(st.dates().filter(lambda day: day.year >= 1000), st.sampled_from(["%B %d, %Y", "%d %b. %Y", "%dth of %B %Y"]))
def test_dates_in_words(day, spelling):
    assert iso_date(day.strftime(spelling)) == day.isoformat()


@pytest.mark.parametrize("text", ["February 30, 2001", "Market 3, 2001", "3 Junction 2001", "2001"])
def test_what_is_no_date(text):
    assert iso_date(text) is None


@given(st.integers())
def test_numbers_with_separators(number):
    assert plain_number(f"{number:,}") == plain_number(f"{number}.00") == str(number)
