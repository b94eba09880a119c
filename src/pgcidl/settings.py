"""Every option, declared once with its type, default and help.

Each command has one class here, whose fields are its own options and groups of options. The
command's flags, its keys in a TOML file, its Python signature and the settings in `run.json` all
come from that class.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from functools import partial
from pathlib import Path
from typing import Annotated, Any, Literal, Protocol, Self, runtime_checkable

from pydantic import Field

from pgcidl._errors import PgcidlError
from pgcidl._options import Frame, Option, Settings
from pgcidl._units import MAX_MPP, MIN_MPP, StainMethod


@runtime_checkable
class Module(Protocol):
    """An `nn.Module`, recognised without importing PyTorch."""

    def state_dict(self) -> Any: ...


PathLike = Path | str
Paths = PathLike | Sequence[PathLike]
Tables = PathLike | Frame | Sequence[PathLike | Frame]
Names = str | Sequence[str]
EncoderChoice = PathLike | Module
# A module, or a function or class of (width, outputs) that makes one.
OwnModule = Callable[..., Any]
# In this order, so that a name that carries its module is not copied as plain text.
ModelChoice = Annotated[OwnModule | str, Field(union_mode="left_to_right")]
NamedModels = Mapping[str, ModelChoice]
Count = Annotated[int, Field(ge=1, strict=True)]
Share = Annotated[float, Field(gt=0, lt=1)]
Rate = Annotated[float, Field(gt=0, le=1)]
Amount = Annotated[float, Field(ge=0)]
Level = Literal["slide", "patient"]  # what a label belongs to
SplitBy = Literal["patient", "site", "leave-one-site-out"]
MapChoice = Literal["all", "errors", "none"]

# For options that cannot change a result, or whose effect the digest of the inputs covers.
_unrecorded = partial(Option, recorded=False)
_argument = partial(Option, argument=True, recorded=False)
_ENCODER = (
    "A preset such as uni, timm:NAME, hf:OWNER/NAME, a folder of weights, or a run; in Python "
    "also a module. Default: convnext-tiny-mid."
)
_LABELS = (
    "CSV or Excel tables with slide_id and label, split files, or folders of class folders; in "
    "Python also DataFrames."
)
_RUNS_LEVEL = "Whether to score each slide or each patient. Default: as the run did."

# Options that several commands take by themselves.
Inputs = Annotated[
    Paths, _argument("INPUT...", "Slides or feature files, or folders of them.", repeats=True)
]
Folder = Annotated[PathLike, _argument("DIR", "The output folder of train or predict.")]
Out = Annotated[PathLike, _unrecorded("DIR", "The folder to write to.")]
Labels = Annotated[Tables | None, _unrecorded("TABLE", _LABELS, repeats=True)]
Encoder = Annotated[EncoderChoice | None, Option("NAME", _ENCODER)]
Maps = Annotated[MapChoice, Option("WHICH", "Which slides get pictures: all, errors or none.")]
Sensitivity = Annotated[
    Share | None, Option("SHARE", "For two classes: add a call that has this sensitivity.")
]
MaskValues = Annotated[
    Names | None,
    Option("1=tumour,...", "Which of a mask's values are tumour, microenvironment or background."),
]
By = Annotated[
    Names | None,
    _unrecorded("COLUMN", "Also score each value, or band of numbers, of a column.", repeats=True),
]
Shard = Annotated[str | None, Option("I/N", "Take only part I of N of the slides.")]
Device = Annotated[str, _unrecorded("NAME", "Where to compute: auto, cpu, cuda, cuda:N or mps.")]
Workers = Annotated[Count | None, _unrecorded("N", "Threads. Default: the cores this job may use.")]
CacheFolder = Annotated[
    PathLike | None,
    _unrecorded("DIR", "Where features are kept. Default: $PGCIDL_CACHE, or the user's cache."),
]


@dataclass(frozen=True, kw_only=True)
class OutcomeSettings(Settings):
    heading = "What to predict"
    regression: Annotated[bool, Option("", "The labels are numbers.")] = False
    time_column: Annotated[
        str | None, _unrecorded("NAME", "For survival: the column of times.")
    ] = None
    event_column: Annotated[
        str | None, _unrecorded("NAME", "For survival: the column where 1 means an event.")
    ] = None
    censored_column: Annotated[
        str | None, _unrecorded("NAME", "In its place: the column where 1 means no event.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class TableSettings(Settings):
    heading = "Slides and columns"
    label_column: Annotated[
        Names | None,
        _unrecorded("NAME", "The column of labels. Several give a run for each.", repeats=True),
    ] = None
    slide_column: Annotated[str | None, _unrecorded("NAME", "The column of slide ids.")] = None
    patient_column: Annotated[str | None, _unrecorded("NAME", "The column of patient ids.")] = None
    site_column: Annotated[str | None, _unrecorded("NAME", "The column of hospitals.")] = None
    split_column: Annotated[
        str | None, _unrecorded("NAME", "The column that says train, val or test.")
    ] = None
    tile_folders: Annotated[bool, _unrecorded("", "Each folder of images is one slide.")] = False


@dataclass(frozen=True, kw_only=True)
class SlideSettings(Settings):
    heading = TableSettings.heading
    masks: Annotated[
        PathLike | None,
        _unrecorded("DIR", "Your own tissue masks or outlines, one for each slide."),
    ] = None
    regions: Annotated[
        PathLike | None,
        _unrecorded("DIR", "Outlines of cores or levels. Each named one is a case of its own."),
    ] = None
    slide_mpp: Annotated[
        Annotated[float, Field(ge=MIN_MPP, le=MAX_MPP)] | None,
        Option("MPP", "µm/px for slides that state none, or an impossible one."),
    ] = None


@dataclass(frozen=True, kw_only=True)
class TileSettings(Settings):
    heading = "Tiles"
    tile_um: Annotated[
        Annotated[float, Field(gt=0, le=100_000)] | None,
        Option("UM", "A tile's side on the glass, in µm. Default: the encoder's."),
    ] = None
    tile_px: Annotated[
        Annotated[int, Field(ge=8, le=2048, strict=True)] | None,
        Option("PX", "A tile's side as the encoder sees it. Default: the encoder's."),
    ] = None
    keep_ink: Annotated[bool, Option("", "Do not look for pen: for blue or green stains.")] = False
    keep_blur: Annotated[bool, Option("", "No effect: tissue out of focus is kept.")] = False
    keep_folds: Annotated[bool, Option("", "No effect: folded tissue is kept.")] = False
    icc: Annotated[bool, Option("", "Convert colours to sRGB by each slide's own profile.")] = False
    fine: Annotated[
        bool,
        Option("", "Maps finer than a tile, also from feature files. It keeps partial tiles too."),
    ] = False
    stain: Annotated[
        StainMethod | None, Option("METHOD", "Normalise the colours, by macenko or reinhard.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class TargetSettings(Settings):
    heading = OutcomeSettings.heading
    classes: Annotated[
        Names | None, Option("A,B,C", "The labels to use, in order. Default: all, sorted.")
    ] = None
    normal_class: Annotated[
        str | None, Option("LABEL", "The label for no lesion. Default: normal, negative or benign.")
    ] = None
    ordinal: Annotated[bool, Option("", "The classes are grades, in their order.")] = False
    worst_slide: Annotated[
        bool, Option("", "With --ordinal: give each patient the grade of their worst slide.")
    ] = False
    class_weighting: Annotated[bool, Option("", "Give rare classes equal weight.")] = False
    horizon: Annotated[
        Annotated[float, Field(gt=0, allow_inf_nan=False)] | None,
        Option("TIME", "For survival: the time to give chances for. Default: the median time."),
    ] = None
    covariates: Annotated[
        Names | None, _unrecorded("A,B", "Columns such as age: report what the slides add to them.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class SplitSettings(Settings):
    heading = "Splits"
    level: Annotated[
        Level,
        Option("WHAT", "What a label belongs to: slide or patient. Survival is the patient's."),
    ] = "slide"
    folds: Annotated[
        Count | None,
        Option(
            "N", "Rounds of cross-validation, if the table has no split. Default: 5; end to end, 1."
        ),
    ] = None
    split_by: Annotated[
        SplitBy, Option("WHAT", "What folds keep whole: patient, site or leave-one-site-out.")
    ] = "patient"
    splits: Annotated[
        Paths | None,
        _unrecorded(
            "PATH",
            "An earlier run; or split files, one for each fold, or their folder.",
            repeats=True,
        ),
    ] = None
    allow_patient_overlap: Annotated[
        bool, _unrecorded("", "Accept given splits that divide a patient. The outputs say so.")
    ] = False
    seed: Annotated[
        int, Field(ge=0, lt=2**32, strict=True), Option("N", "The seed for splits and training.")
    ] = 0


@dataclass(frozen=True, kw_only=True)
class EndToEndSettings(Settings):
    heading = "Training the encoder"
    recipe: Annotated[
        Literal["warm", "paper"] | None,
        Option("NAME", "How to train it: warm or paper. Default: warm; for pgcidl-paper, paper."),
    ] = None
    steps: Annotated[
        Count | None, Option("N", "Steps of the warm recipe, whatever the cohort. Default: 300.")
    ] = None
    second_pass: Annotated[
        Literal["sampled", "exact"] | None,
        Option("KIND", "The paper recipe's gradient: sampled (default) or exact, from all tiles."),
    ] = None
    encoder_stages: Annotated[
        Count | None, Option("N", "Train only the encoder's last N stages. Default: all.")
    ] = None
    encoder_lr: Annotated[
        Rate | None, Option("RATE", "The encoder's learning rate. Default: the recipe's.")
    ] = None
    head_lr: Annotated[
        Rate | None, Option("RATE", "The head's learning rate. Default: the recipe's.")
    ] = None
    augment: Annotated[
        bool | None,
        Option(
            "", "Flip, turn and restain tiles. Default: the recipe's.", "--augment/--no-augment"
        ),
    ] = None


@dataclass(frozen=True, kw_only=True)
class FitSettings(Settings):
    heading = "Training"
    end_to_end: Annotated[
        bool,
        Option(
            "",
            "Train the image encoder too, or leave it as it is (frozen, the default).",
            "--end-to-end/--frozen",
        ),
    ] = False
    epochs: Annotated[
        Count | None, Option("N", "Passes over the training slides. Default: the model's.")
    ] = None
    slides_per_step: Annotated[
        Count | None, Option("N", "Slides in a step. Default: the model's or the recipe's.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class ComputeSettings(Settings):
    heading = "Machine"
    device: Device = "auto"
    workers: Workers = None
    cache: CacheFolder = None
    memory_gb: Annotated[
        Amount | None,
        _unrecorded("N", "GB of memory for features. Default: half of what is free."),
    ] = None
    precision: Annotated[
        Literal["auto", "float32", "bfloat16"] | None,
        Option("NAME", "The encoder's precision: auto (default), float32 or bfloat16."),
    ] = None
    ray: Annotated[
        str | None, _unrecorded("ADDRESS", "Run on a Ray cluster: auto, HOST:PORT or local.")
    ] = None


@dataclass(frozen=True, kw_only=True)
class ScoreSettings(Settings):
    level: Annotated[Level | None, Option("WHAT", _RUNS_LEVEL)] = None
    include_seen: Annotated[
        bool, Option("", "Also score slides and patients that trained the model.")
    ] = False


@dataclass(frozen=True, kw_only=True)
class OutlineSettings(Settings):
    annotations: Annotated[
        PathLike | None, _unrecorded("DIR", "Outlines or masks to score the maps against.")
    ] = None
    tumour_classes: Annotated[
        Names | None, _unrecorded("A,B", "The classes of outlines that mean tumour.")
    ] = None
    mask_values: MaskValues = None


@dataclass(frozen=True)
class StudySettings(Settings):
    """The options that `train` and `compare` share."""

    inputs: Inputs
    labels: Annotated[
        Tables | None,
        _unrecorded(
            "TABLE", f"{_LABELS} Without any, a slide's folder is its class.", repeats=True
        ),
    ]
    out: Out
    _: KW_ONLY
    maps: Maps = "all"
    outcome: OutcomeSettings = OutcomeSettings()
    target: TargetSettings = TargetSettings()
    split: SplitSettings = SplitSettings()
    table: TableSettings = TableSettings()
    slides: SlideSettings = SlideSettings()
    tiles: TileSettings = TileSettings()
    fit: FitSettings = FitSettings()
    tuning: EndToEndSettings = EndToEndSettings()
    compute: ComputeSettings = ComputeSettings()

    @property
    def fold_count(self) -> int:
        return self.split.folds or (1 if self.fit.end_to_end else 5)


@dataclass(frozen=True, kw_only=True)
class TrainSettings(StudySettings):
    """Train on labelled slides; write the model, held-out metrics, maps and a report."""

    model: Annotated[
        ModelChoice,
        Option("NAME", "pgcidl, or another from `pgcidl list`; in Python also your own module."),
    ] = "pgcidl"
    model_options: Annotated[
        Mapping[str, object] | None,
        Option(
            "KEY=VALUE", "A model's option, such as smoothing=off.", "--model-option", repeats=True
        ),
    ] = None
    encoder: Encoder = None
    error_rate: Annotated[
        Share, Option("SHARE", "How often a set of classes or an interval may miss the label.")
    ] = 0.1
    sensitivity: Sensitivity = None
    outlines: Annotated[
        PathLike | None,
        _unrecorded("DIR", "Outlines or masks of any training slides, to learn from."),
    ] = None
    mask_values: MaskValues = None
    by: By = None
    repeats: Annotated[
        Count, _unrecorded("N", "Cross-validate N times with other folds, for the score's spread.")
    ] = 1
    learning_curve: Annotated[
        bool, _unrecorded("", "Also give the score against the number of training patients.")
    ] = False
    dry_run: Annotated[bool, _unrecorded("", "Only work out the splits and the cost.")] = False

    @property
    def model_name(self) -> str:
        """The model, once the defaults are filled in and have named any module."""
        assert isinstance(self.model, str)
        return self.model


@dataclass(frozen=True, kw_only=True)
class CompareSettings(StudySettings):
    """Train several models on the same splits; write a run for each, and tables and figures."""

    models: Annotated[
        ModelChoice | NamedModels | Sequence[ModelChoice | NamedModels],
        _unrecorded(
            "A,B",
            "Models, variants such as clam-sb:subtyping=on, or groups: all, baselines, "
            "end-to-end-baselines, ablation-steps, ablation-effects. The first is the reference. "
            "In Python also your own modules, or a dict of them by name.",
        ),
    ] = "all"
    encoder: Annotated[
        EncoderChoice | Sequence[EncoderChoice] | None, _unrecorded("NAME", _ENCODER, repeats=True)
    ] = None
    runs: Annotated[
        Paths | None,
        _unrecorded(
            "A B",
            "Train nothing: pair finished runs or predictions on the slides that they share. They "
            "take the place of the inputs, and the first is the reference.",
            repeats=True,
        ),
    ] = None
    annotation: OutlineSettings = OutlineSettings()

    @classmethod
    def of(cls, **options: Any) -> Self:
        if options.get("inputs") is None:
            options["inputs"] = ()
        settings = super().of(**options)
        if not (settings.inputs or settings.runs):
            raise PgcidlError("compare needs slides or feature files, or else --runs.")
        return settings


@dataclass(frozen=True)
class PredictSettings(Settings):
    """Apply a trained model to new slides; write predictions, maps and a report."""

    run: Annotated[PathLike, _argument("RUN", "The output folder of train, or its model folder.")]
    inputs: Inputs
    out: Out
    _: KW_ONLY
    labels: Labels = None
    maps: Maps = "all"
    encoder: Annotated[
        EncoderChoice | None,
        Option("DIR", "A folder with the run's encoder weights; in Python, also the run's module."),
    ] = None
    model: Annotated[
        OwnModule | None,
        _unrecorded("", "In Python: the run's module, if it was your own.", is_python_only=True),
    ] = None
    error_rate: Annotated[
        Share | None,
        Option("SHARE", "How often a set or an interval may miss. Default: the run's."),
    ] = None
    sensitivity: Sensitivity = None
    fine: Annotated[bool, Option("", "Maps finer than a tile.")] = False
    shard: Shard = None
    by: By = None
    scoring: ScoreSettings = ScoreSettings()
    outcome: OutcomeSettings = OutcomeSettings()
    table: TableSettings = TableSettings()
    slides: SlideSettings = SlideSettings()
    compute: ComputeSettings = ComputeSettings()


@dataclass(frozen=True)
class EvaluateSettings(Settings):
    """Score predictions against a table, and maps against outlines; refresh the report."""

    folder: Folder
    labels: Annotated[Tables, _unrecorded("TABLE", _LABELS, repeats=True)]
    _: KW_ONLY
    out: Annotated[
        PathLike | None, _unrecorded("DIR", "Write there, and leave the run as it is.")
    ] = None
    by: By = None
    scoring: ScoreSettings = ScoreSettings()
    annotation: OutlineSettings = OutlineSettings()
    outcome: OutcomeSettings = OutcomeSettings()
    table: TableSettings = TableSettings()


@dataclass(frozen=True)
class ExtractSettings(Settings):
    """Turn slides into feature files, which train and predict take as input."""

    inputs: Inputs
    out: Out
    _: KW_ONLY
    labels: Labels = None
    encoder: Encoder = None
    shard: Shard = None
    table: TableSettings = TableSettings()
    slides: SlideSettings = SlideSettings()
    tiles: TileSettings = TileSettings()
    compute: ComputeSettings = ComputeSettings()


@dataclass(frozen=True)
class ExploreSettings(Settings):
    """Find a cohort's tissue types, outliers and copies, without any label."""

    inputs: Inputs
    out: Out
    _: KW_ONLY
    labels: Labels = None
    encoder: Encoder = None
    table: TableSettings = TableSettings()
    slides: SlideSettings = SlideSettings()
    tiles: TileSettings = TileSettings()
    compute: ComputeSettings = ComputeSettings()


@dataclass(frozen=True)
class InspectSettings(Settings):
    """Say what would be used, and list the problems, before any long work."""

    inputs: Inputs
    labels: Labels = None
    _: KW_ONLY
    preview: Annotated[
        PathLike | None, Option("FILE.png", "Draw each slide's tiles on a contact sheet.")
    ] = None
    encoder: Encoder = None
    workers: Workers = None
    outcome: OutcomeSettings = OutcomeSettings()
    table: TableSettings = TableSettings()
    slides: SlideSettings = SlideSettings()
    tiles: TileSettings = TileSettings()


@dataclass(frozen=True, kw_only=True)
class DemoSettings(Settings):
    """Draw a small synthetic cohort, train on it, and print the report's path."""

    out: Out = "pgcidl-demo"
    device: Device = "auto"
    workers: Workers = None
    cache: CacheFolder = None


@dataclass(frozen=True, kw_only=True)
class ViewSettings(Settings):
    """Zoom into the slides and their maps in a browser, ask what if, and mark the maps."""

    folder: Annotated[
        PathLike, _argument("DIR", "The output of train, predict, compare or explore.")
    ]
    slides: Annotated[
        Paths, Option("DIR", "Where the slides or features are now.", repeats=True)
    ] = ()
    run: Annotated[PathLike | None, Option("RUN", "Where the model is now.")] = None
    port: Annotated[int, Field(ge=0, le=65535), Option("N", "The port; 0 takes a free one.")] = 0
    cache: CacheFolder = None


@dataclass(frozen=True, kw_only=True)
class QupathSettings(Settings):
    """Export a run's maps, with a script that adds them to a QuPath project."""

    folder: Folder
    out: Out
    tiles: Annotated[bool, Option("", "Also export each tile's scores.")] = False
    crop: Annotated[
        bool,
        Option("", "Count from the scanned area, as QuPath does (default).", "--crop/--no-crop"),
    ] = True


@dataclass(frozen=True, kw_only=True)
class DoctorSettings(Settings):
    """Check the readers, devices, weights and speed, and say how to mend what is missing."""

    device: Device = "auto"
    cache: CacheFolder = None


@dataclass(frozen=True, kw_only=True)
class CacheSettings(Settings):
    """Show the size of the feature cache, or prune it."""

    prune: Annotated[bool, Option("", "Remove cached features: all, unless some are kept.")] = False
    keep_days: Annotated[Amount | None, Option("N", "Keep those used in the last N days.")] = None
    keep_gb: Annotated[Amount | None, Option("N", "Keep the last used, up to N GB.")] = None
    cache: CacheFolder = None


@dataclass(frozen=True, kw_only=True)
class ListSettings(Settings):
    """List the models and the encoders."""


COMMANDS: dict[str, type[Settings]] = {
    "demo": DemoSettings,
    "inspect": InspectSettings,
    "extract": ExtractSettings,
    "explore": ExploreSettings,
    "train": TrainSettings,
    "predict": PredictSettings,
    "evaluate": EvaluateSettings,
    "compare": CompareSettings,
    "view": ViewSettings,
    "qupath": QupathSettings,
    "list": ListSettings,
    "doctor": DoctorSettings,
    "cache": CacheSettings,
}
