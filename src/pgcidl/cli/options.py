"""The command line's arguments and options.

Each option defaults to None, for "not given": a settings file, or else the workflow, then decides.
"""

from pathlib import Path
from typing import Annotated, Any

import typer

_TILES, _TRAINING, _MACHINE = "Tiles and encoder", "Training", "Machine"
_CONFIDENCE, _TUNING, _COLUMNS = "Confidence", "End to end", "Columns"


def _option(metavar: str, text: str, panel: str | None = None, *names: str) -> Any:
    return typer.Option(*names, metavar=metavar, help=text, rich_help_panel=panel)


Inputs = Annotated[
    list[Path],
    typer.Argument(metavar="INPUT...", help="Slides or feature files, or folders of them."),
]
Run = Annotated[
    Path, typer.Argument(metavar="RUN", help="The output of train, or its model folder.")
]
Folder = Annotated[Path, typer.Argument(metavar="DIR", help="The output of train or predict.")]
Out = Annotated[Path, _option("DIR", "The folder to write to.")]
_TABLE = "CSV or Excel with slide_id and label; or a split file, or class folders. May be repeated."
Labels = Annotated[list[Path], _option("TABLE", _TABLE)]
OptionalLabels = Annotated[list[Path] | None, _option("TABLE", _TABLE)]
TrainingLabels = Annotated[
    list[Path] | None, _option("TABLE", f"{_TABLE} Default: each slide's folder.")
]
SlideColumn = Annotated[str | None, _option("NAME", "The table's column of slides.", _COLUMNS)]
LabelColumn = Annotated[str | None, _option("NAME", "Its column of labels.", _COLUMNS)]
PatientColumn = Annotated[str | None, _option("NAME", "Its column of patients.", _COLUMNS)]
SiteColumn = Annotated[str | None, _option("NAME", "Its column of sites.", _COLUMNS)]
Preview = Annotated[Path | None, _option("FILE.png", "Draw each slide's tiles on a contact sheet.")]
Prune = Annotated[
    bool | None, typer.Option("--prune", help="Remove cached features: all, unless some are kept.")
]
KeepDays = Annotated[float | None, _option("N", "Keep those used in the last N days.")]
KeepGb = Annotated[float | None, _option("N", "Keep the last used, up to N GB.")]
Annotations = Annotated[
    Path | None, _option("DIR", "Outlines to score the maps against: GeoJSON or XML, one a slide.")
]
TumourClasses = Annotated[str | None, _option("A,B", "The outline classes that mean tumour.")]
Viewed = Annotated[
    Path, typer.Argument(metavar="DIR", help="The output of train, predict or compare.")
]
Slides = Annotated[
    list[Path] | None, _option("DIR", "Where the slides or features are now. May be repeated.")
]
MovedRun = Annotated[Path | None, _option("RUN", "Where the model that predicted is now.")]
Port = Annotated[int | None, _option("N", "On this computer. Default: any free one.")]
Tiles = Annotated[bool | None, _option("", "Also export each tile's scores.", None, "--tiles")]
Crop = Annotated[
    bool | None,
    typer.Option("--crop/--no-crop", help="Count from the scanned area, as QuPath does (default)."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON in place of a table.")]
Maps = Annotated[
    str | None, _option("WHICH", "Which slides get pictures: all (default), errors or none.")
]
Config = Annotated[Path | None, _option("FILE", "These options as TOML. Flags win.")]

_ENCODER = (
    "swin-tiny-mid (default), another preset such as uni, timm:NAME, hf:OWNER/NAME, a weights "
    "folder or a run."
)
Encoder = Annotated[str | None, _option("NAME", _ENCODER, _TILES)]
Encoders = Annotated[list[str] | None, _option("NAME", f"{_ENCODER} May be repeated.", _TILES)]
EncoderFolder = Annotated[
    Path | None, _option("DIR", "A folder with the run's encoder weights, for use offline.", _TILES)
]
TileUm = Annotated[
    float | None, _option("UM", "Tile side on the glass. Default: the encoder's.", _TILES)
]
TilePx = Annotated[
    int | None, _option("PX", "Tile side as the encoder sees it. Default: the encoder's.", _TILES)
]
SlideMpp = Annotated[
    float | None, _option("MPP", "µm/px for slides that state none, or an impossible one.", _TILES)
]
TileFolders = Annotated[
    bool | None,
    _option("", "Each folder of images is one slide's tiles.", _TILES, "--tile-folders"),
]
Masks = Annotated[
    Path | None, _option("DIR", "Your own tissue masks or outlines, one a slide.", _TILES)
]
KeepInk = Annotated[
    bool | None, _option("", "Do not look for pen: for blue or green stains.", _TILES, "--keep-ink")
]
Stain = Annotated[
    str | None, _option("METHOD", "Normalise colours: macenko or reinhard. Default: no.", _TILES)
]

Model = Annotated[
    str | None,
    _option("NAME", "pgcidl (default), pgcidl-paper, or a baseline such as abmil.", _TRAINING),
]
Models = Annotated[
    str | None,
    _option(
        "A,B",
        "Models, variants such as clam-sb:subtyping=on, or groups: all (default), baselines, "
        "end-to-end-baselines, ablation-steps, ablation-effects. The first is the reference.",
    ),
]
ModelOptions = Annotated[
    list[str] | None,
    _option("KEY=VALUE", "Such as smoothing=off. May be repeated.", _TRAINING, "--model-option"),
]
EndToEnd = Annotated[
    bool | None,
    typer.Option(
        "--end-to-end/--frozen",
        help="Train the encoder too, or keep it frozen (default).",
        rich_help_panel=_TRAINING,
    ),
]
Classes = Annotated[
    str | None, _option("A,B,C", "The labels to use, in order. Default: all, sorted.", _TRAINING)
]
NormalClass = Annotated[
    str | None,
    _option("LABEL", "The label for no lesion. Default: normal, negative or benign.", _TRAINING),
]
Ordinal = Annotated[
    bool | None, _option("", "The classes are grades, in their order.", _TRAINING, "--ordinal")
]
Level = Annotated[
    str | None, _option("WHAT", "What a label belongs to: slide (default) or patient.", _TRAINING)
]
RunsLevel = Annotated[str | None, _option("WHAT", "slide or patient. Default: the run's.")]
IncludeSeen = Annotated[
    bool | None,
    _option("", "Also score slides and patients that trained the model.", None, "--include-seen"),
]
ClassWeighting = Annotated[
    bool | None, _option("", "Give rare classes equal weight.", _TRAINING, "--class-weighting")
]
SplitBy = Annotated[
    str | None, _option("WHAT", "patient (default), site or leave-one-site-out.", _TRAINING)
]
DryRun = Annotated[
    bool | None, _option("", "Print the splits and the cost, and stop.", None, "--dry-run")
]
Folds = Annotated[
    int | None,
    _option("N", "Folds, if the table has no split. Default: 5; end to end, 1.", _TRAINING),
]
Epochs = Annotated[int | None, _option("N", "Default: the model's.", _TRAINING)]
Seed = Annotated[int | None, _option("N", "For splits and training. Default: 0.", _TRAINING)]

Recipe = Annotated[
    str | None, _option("NAME", "warm or paper. Default: warm; for pgcidl-paper, paper.", _TUNING)
]
SecondPass = Annotated[str | None, _option("KIND", "sampled (default) or exact.", _TUNING)]
EncoderStages = Annotated[
    int | None, _option("N", "Train only the last N stages. Default: all.", _TUNING)
]
EncoderLr = Annotated[
    float | None, _option("RATE", "The encoder's learning rate. Default: the recipe's.", _TUNING)
]
HeadLr = Annotated[
    float | None, _option("RATE", "The head's learning rate. Default: the recipe's.", _TUNING)
]
SlidesPerStep = Annotated[int | None, _option("N", "Default: 1.", _TUNING)]
Augment = Annotated[
    bool | None,
    typer.Option(
        "--augment/--no-augment",
        help="Flips, turns and stain jitter. Default: the recipe's.",
        rich_help_panel=_TUNING,
    ),
]

ErrorRate = Annotated[
    float | None,
    _option(
        "SHARE",
        "How often a slide's set of classes may miss. Default: 0.1, or the run's.",
        _CONFIDENCE,
    ),
]
Sensitivity = Annotated[
    float | None,
    _option("SHARE", "For two classes: add a call with this sensitivity.", _CONFIDENCE),
]

Device = Annotated[
    str | None, _option("NAME", "auto (default), cpu, cuda, cuda:N or mps.", _MACHINE)
]
Precision = Annotated[
    str | None, _option("NAME", "The encoder's: auto (default), float32 or bfloat16.", _MACHINE)
]
Ray = Annotated[
    str | None, _option("ADDRESS", "Run on a Ray cluster: auto, HOST:PORT or local.", _MACHINE)
]
Shard = Annotated[str | None, _option("I/N", "Take only part I of N of the slides.", _MACHINE)]
Workers = Annotated[int | None, _option("N", "Default: the cores this job may use.", _MACHINE)]
Cache = Annotated[
    Path | None, _option("DIR", "Default: $PGCIDL_CACHE, or the user's cache folder.", _MACHINE)
]
