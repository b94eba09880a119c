"""The model card: a page in the model's folder, for whoever is given it. It names no one."""

import re

from pgcidl._atomic import write_text
from pgcidl._names import counted
from pgcidl.encoders.registry import PRESETS
from pgcidl.encoders.spec import TUNED
from pgcidl.formats import Record
from pgcidl.reporting.methods import methods_paragraph
from pgcidl.reporting.page import rendered
from pgcidl.reporting.verdict import headline, main_score
from pgcidl.runs.folder import Run
from pgcidl.runs.model import ModelFolder

CARD_PAGE = "README.md"


def write_model_card(run: Run, metrics: Record) -> None:
    model = ModelFolder.open(run.folder)
    model.save_tested(main_score(run, metrics))
    preset = PRESETS.get(model.card.encoder.name.removesuffix(TUNED))
    learnt = {name for fold in run.splits for name in fold.train + fold.val}
    page = rendered(
        "model_card.md.j2",
        run=run,
        card=model.card,
        metrics=metrics,
        headline=headline(run, metrics),
        methods=methods_paragraph(run, metrics),
        learnt=counted(len(learnt), "slide"),
        licence=preset and preset.licence,
        text=lambda words: re.sub(r"([\\`*_\[\]<>|&~$#])", r"\\\1", " ".join(str(words).split())),
    )
    write_text(model.path / CARD_PAGE, page)
