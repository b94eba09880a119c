import openpyxl
import pytest
from support import read_rows

from pgcidl import PgcidlError
from pgcidl._notices import Notices
from pgcidl.dataset.discover import read_table
from pgcidl.dataset.tables.columns import ColumnSpec, columns_of
from pgcidl.dataset.tables.rows import Row
from pgcidl.settings import PredictSettings, TrainSettings


def test_a_column_is_chosen_where_two_could_be_meant_or_none_is_known(file):
    path = file("reference.csv", "image,type,class,center\na.tif,tumor,micro,0\n")
    with pytest.raises(PgcidlError, match="Choose with --label-column"):
        read_rows(path)
    assert read_rows(path, label_column="Type") == [Row("a", "tumor", site="0")]
    with pytest.raises(PgcidlError, match="has no grade column, only 'image', 'type'"):
        read_rows(path, label_column="grade")
    path = file("own.csv", "Scan;Dx;MRN\na;x;1\n")
    with pytest.raises(PgcidlError, match=r"begins 'Scan', 'Dx', 'MRN'.*--slide-column"):
        read_rows(path)
    columns = {"slide_column": "Scan", "label_column": "Dx", "patient_column": "MRN"}
    assert read_rows(path, **columns) == [Row("a", "x", "1")]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("slide_id,class,type\na,1,2\n", "'class' and 'type' could each be the label column"),
    ],
)
def test_a_column_that_two_names_could_mean_is_refused(read, content, message):
    with pytest.raises(PgcidlError, match=message):
        read(content)


def test_a_column_chosen_for_one_purpose_is_not_recognised_for_another(file):
    path = file("a.csv", "slide,label,case\na,x,y\n")
    assert read_rows(path, label_column="case") == [Row("a", "y")]


def test_a_row_whose_values_are_column_names_is_not_the_header(read):
    assert read("slide_id,label\na,x\nimage,type\n") == [Row("a", "x"), Row("image", "type")]


def trained_with(is_one_of_several=False, **options):
    settings = TrainSettings.of(inputs="", labels="", out="", **options)
    return columns_of(settings, is_one_of_several=is_one_of_several)


SUBTYPE = trained_with(label_column="subtype")
SURVIVAL = trained_with(time_column="months", event_column="died")


def read_for(columns, *tables, task="classification", need_labels=False, **options):
    """The rows and notices for a model: in `predict` or, with `need_labels`, in `evaluate`."""
    settings = PredictSettings.of(run="", inputs="", out="", **options)
    spec = ColumnSpec.for_model(settings, task, columns)
    notices = Notices()
    table = read_table(tables, spec, notices, need_labels=need_labels)
    notices.stop_on_faults()
    return list(table.rows), notices


def test_a_models_columns_are_read_as_in_training_from_whichever_table_has_them(file):
    slides = file("slides.csv", "Scan,image,MRN,case,class,type,site\na,x,p1,c1,1,2,colon\n")
    patients = file("patients.csv", "MRN,Subtype,Hospital\np1,lobular,north\n")
    ids = {"slide_column": "Scan", "patient_column": "MRN", "site_column": "hospital"}
    columns = trained_with(label_column="subtype", **ids)
    assert read_for(columns, slides, patients) == ([Row("a", "lobular", "p1", "north")], [])
    rows, _ = read_for(columns, slides, patients, label_column="type", site_column="site")
    assert rows == [Row("a", "2", "p1", "colon")]


def test_usual_names_serve_where_no_table_has_the_models_and_that_is_announced(file):
    columns = trained_with(label_column="tumour", slide_column="Scan", patient_column="MRN")
    rows, notices = read_for(columns, file("a.csv", "slide;Class;case\na;tumour;p1\n"))
    assert rows == [Row("a", "tumour", "p1")]
    assert "no tumour column, which the model was trained with, so 'Class' is used" in str(
        notices[0]
    )
    assert "no MRN column" in str(notices[1]) and "--patient-column" in str(notices[1])


def test_the_worksheet_with_the_models_column_wins_and_else_that_with_a_usual_name(tmp_path):
    book = openpyxl.Workbook()
    for name in ("notes", "label", "subtype"):
        sheet = book.create_sheet(name)
        sheet.append(["slide_id", name])
        sheet.append(["a", f"from {name}"])
    book.save(tmp_path / "a.xlsx")
    assert read_for(SUBTYPE, tmp_path / "a.xlsx")[0] == [Row("a", "from subtype")]
    other = trained_with(label_column="grade")
    assert read_for(other, tmp_path / "a.xlsx")[0] == [Row("a", "from label")]


@pytest.mark.parametrize(
    ("columns", "task"),
    [
        (trained_with(is_one_of_several=True, label_column="KRAS"), "classification"),
        ({"label_column": "KRAS"}, "classification"),  # one of several, as earlier releases stored
        (trained_with(label_column="KRAS", regression=True), "regression"),
    ],
)
@pytest.mark.parametrize("text", ["slide_id,label\na,1\n", "train,test,test_label\nb,a,1\n"])
def test_nothing_stands_in_for_one_of_several_targets_or_a_number(file, columns, task, text):
    with pytest.raises(PgcidlError, match="has no KRAS column"):
        read_for(columns, file("a.csv", text), task=task)


@pytest.mark.parametrize(("columns", "name"), [({}, "label"), (SUBTYPE, "subtype")])
def test_a_table_that_gives_a_model_nothing_is_refused(file, columns, name):
    message = f"no {name} column, only 'slide_id', 'dx'. Choose one with --label-column"
    with pytest.raises(PgcidlError, match=message):
        read_for(columns, file("a.csv", "slide_id,dx\na,x\n"))


@pytest.mark.parametrize("column", ["patient_id", "site", "mpp", "path", "age"])
def test_a_table_without_labels_serves_only_predict_and_only_for_another_column(file, column):
    path = file("a.csv", f"slide_id,{column}\na,1\n")
    columns = SUBTYPE | {"covariates": ["age"]}
    (row,), notices = read_for(columns, path)
    assert not row.label
    assert "nothing will be scored" in str(notices[0]) and "--label-column" in str(notices[0])
    with pytest.raises(PgcidlError, match="no subtype column"):
        read_for(columns, path, need_labels=True)


def test_a_time_without_its_event_is_no_label(file):
    with pytest.raises(PgcidlError, match=r"no died column.*--time-column"):
        read_for(SURVIVAL, file("a.csv", "slide_id,months\na,3\n"), task="survival")
