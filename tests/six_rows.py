"""Six predictions, few enough to score by hand."""

from support import answer_of

from pgcidl.results.answers import Prediction
from pgcidl.targets.classes import Classes

TARGET = Classes(("no", "yes")).target()
ROWS = [
    Prediction("a", "p1", "north", "0", "no", 0, answer=answer_of(no=0.9, yes=0.1)),
    Prediction("b", "p1", "north", "0", "yes", 1, answer=answer_of(no=0.3, yes=0.7)),
    Prediction("c", "p2", "south", "1", "no", 0, answer=answer_of(no=0.2, yes=0.8)),
    Prediction("d", "p2", "south", "1", "yes", 1, status="no_tissue", message="Blank."),
    Prediction("e", "p3", "south", "1", "maybe", answer=answer_of(no=0.5, yes=0.5)),
    Prediction("f", answer=answer_of(no=0.4, yes=0.6)),
]
