"""Compression, encodings, workbooks, missing headers, chunked parsing and peak memory."""

import bz2
import datetime
import gzip
import io
import lzma
import tracemalloc
import zipfile
from compression import zstd

import numpy as np
import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from helpers import have_same_data

from sb3_rvs import load_dataset
from sb3_rvs.data.formats.tables import delimited

pytestmark = pytest.mark.filterwarnings("error")

CSV = "episode,obs_0,obs_1,action,reward,operator\n0,1.5,7,2,0.5,Müller\n0,2.5,8,0,1.5,Jörg\n1,3.5,9,1,2.5,Zoë\n"
FRAME = pd.read_csv(io.StringIO(CSV))
INDICES = {"episode": 0, "observations": [1, 2], "actions": 3, "rewards": 4}


@pytest.fixture
def load_bytes(tmp_path):
    def load_bytes(content, name="log.csv", **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return load_dataset(tmp_path / name, **options)

    return load_bytes


def compress_zip(content, names=("export/log.csv", "__MACOSX/export/._log.csv", "README.txt")):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name in names:
            archive.writestr(name, content)
    return buffer.getvalue()


def make_workbook(**sheets):
    workbook = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(buffer := io.BytesIO())
    return buffer.getvalue()


@pytest.mark.parametrize(("suffix", "module"), [("gz", gzip), ("bz2", bz2), ("xz", lzma), ("zst", zstd)])
def test_compressed_csv_equals_plain_csv(load_bytes, suffix, module):
    content = module.compress(CSV.encode("utf-16"))
    assert have_same_data(load_bytes(content, f"log.csv.{suffix}"), load_dataset(FRAME))
    for corrupted in content[:-12], CSV:
        with pytest.raises(ValueError, match="truncated, corrupted or in another format"):
            load_bytes(corrupted, f"log.csv.{suffix}")


def test_zip_with_one_table_is_read(load_bytes):
    assert have_same_data(load_bytes(compress_zip(CSV), "log.zip"), load_dataset(FRAME))
    with pytest.raises(ValueError, match=r"2 tables\. Extract it"):
        load_bytes(compress_zip(CSV, ["a.csv", "b.csv"]), "log.zip")


@pytest.mark.parametrize("name", ["log.csv.gz", "log.xlsx", "log.parquet"])
def test_directory_with_one_table_in_two_formats_raises(tmp_path, name):
    (tmp_path / "log.csv").touch()
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match="may contain the same rows"):
        load_dataset(tmp_path)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16", "utf-16-le", "utf-16-be"])
def test_excel_encodings_equal_utf8(load_bytes, encoding):
    assert have_same_data(load_bytes(CSV.encode(encoding)), load_dataset(FRAME))


def test_selected_text_is_exact_or_its_encoding_is_requested(load_bytes):
    for encoding, options in ("utf-16", {}), ("cp1252", {"encoding": "cp1252"}):
        data = load_bytes(CSV.encode(encoding), observation_keys="operator", **options)
        assert data.decode_observations()["operator"].tolist() == ["Müller", "Jörg", "Zoë"]
    for columns in {"observations": "operator"}, {"episode": "operator"}:
        with pytest.raises(ValueError, match=r"Row 2, column 'operator': 'M.ller' is not UTF-8.*encoding='cp1252'"):
            load_bytes(CSV.encode("cp1252"), columns=columns)
    with pytest.raises(ValueError, match=r"not UTF-8.*encoding='cp1252'"):
        load_bytes(CSV.replace("obs_0", "Größe").encode("cp1252"), observation_keys="Größe")
    with pytest.raises(ValueError, match="not ascii text"):
        load_bytes(CSV, encoding="ascii")


def test_utf16_text_file_in_directory_is_read(tmp_path):
    (tmp_path / "a.csv").write_text(CSV, "utf-8")
    (tmp_path / "b.txt").write_text(CSV.replace(",", "\t"), "utf-16")
    assert load_dataset(tmp_path).n_transitions == 6


def test_workbook_equals_csv(load_bytes):
    header, *rows = [list(FRAME), *FRAME.to_numpy().tolist()]
    steps = [["Line 2"], [], header, rows[0], [], [None, "2.5", *rows[1][2:]], rows[2]]
    content = make_workbook(notes=[["Recorded on Monday"]], steps=steps)
    data = load_bytes(content, "log.xlsx")
    assert have_same_data(data, load_dataset(FRAME)) and data.action_space.n == 3
    assert have_same_data(load_bytes(make_workbook(steps=rows), "log.xlsx", columns=INDICES), data)
    with pytest.raises(ValueError, match="Row 8, column 'reward': the cell is empty"):
        load_bytes(make_workbook(steps=[*steps, [1, 1, 1, 1]]), "log.xlsx")
    with pytest.raises(ValueError, match="not a workbook"):
        load_bytes(content[:-30], "log.xlsx")


def test_numeric_header_is_not_read_as_a_step(load_bytes):
    columns = {"observations": "1", "actions": "2", "episode": "3"}
    with pytest.raises(ValueError, match="Row 1 may be a header"):
        load_bytes("1,2,3,4\n5,1,0,0\n6,0,0,0\n", columns=columns)
    assert load_bytes("1,2,4,4\n5,1,0,4\n", columns=columns).actions.tolist() == [4, 0]


def test_workbook_errors_are_not_empty_cells(load_bytes):
    def load_cell(column, cell, **options):
        table = FRAME.astype(object)
        table.loc[1, column] = cell
        return load_bytes(make_workbook(steps=[list(table), *table.to_numpy().tolist()]), "log.xlsx", **options)

    for column in "obs_0", "operator", "episode":
        with pytest.raises(ValueError, match=f"Row 3, column '{column}': it has the error #DIV/0!"):
            load_cell(column, "#DIV/0!", observation_keys=["obs_0", "operator"])
    assert have_same_data(load_cell("operator", "#REF!"), load_dataset(FRAME))
    assert load_cell("obs_0", "#N/A").observations["missing"].ravel().tolist() == [0, 1, 1, 0, 0]


@pytest.mark.parametrize("suffix", ["", ".csv", ".parquet", ".xlsx"])
def test_only_rows_without_any_value_are_dropped(tmp_path, suffix):
    def load_table(table):
        if suffix:
            getattr(table, f"to_{suffix[1:].replace('xlsx', 'excel')}")(tmp_path / f"log{suffix}", index=False)
        return load_dataset(tmp_path / f"log{suffix}" if suffix else table)

    table = FRAME.reindex([0, -1, 1, 2])
    assert load_table(table).episode_lengths.tolist() == [2, 1]
    table.loc[-1, "operator"] = "Ann"
    with pytest.raises(ValueError, match=r"Row [13], column 'action': the cell is empty"):
        load_table(table)


def test_several_sheets_with_steps_need_the_sheet_option(load_bytes):
    rows = [list(FRAME), *FRAME.to_numpy().tolist()]
    content = make_workbook(raw=rows, cleaned=rows[:3])
    assert load_bytes(content, "log.xlsx", sheet="cleaned").n_transitions == 2
    with pytest.raises(ValueError, match=r"\['raw', 'cleaned'\].*sheet="):
        load_bytes(content, "log.xlsx")
    with pytest.raises(ValueError, match="no sheet 'Raw'"):
        load_bytes(content, "log.xlsx", sheet="Raw")


@pytest.mark.parametrize("make_time", [lambda minute: datetime.datetime(2024, 1, 1, 9, minute), datetime.time])
def test_workbook_times_reveal_gaps(load_bytes, make_time):
    rows = [[0, make_time(value), 1, 0.5] for value in range(22) if value != 15]
    data = load_bytes(make_workbook(steps=[["episode", "time", "obs", "action"], *rows]), "log.xlsx")
    assert data.episode_lengths.tolist() == [15, 6]


ROWS = CSV.partition("\n")[2]


@pytest.mark.parametrize(
    "text",
    [
        ROWS,
        ROWS.replace(",", " "),
        ROWS.replace(",", ", "),
        "Line 2\n\n" + ROWS.replace(",", ";").replace(".", ","),
        CSV,
        FRAME.set_axis(range(6), axis=1).to_csv(index=False),
        FRAME.set_axis(range(6), axis=1).to_csv(),
    ],
)
def test_column_indices_read_every_step(load_bytes, text):
    for columns in INDICES, INDICES | {"observations": ["1", "2"]}:  # The command line passes text.
        assert have_same_data(load_bytes(text, columns=columns), load_dataset(FRAME))


def test_headerless_row_that_contains_the_indices_is_a_step(load_bytes):
    data = load_bytes("5,1,0\n2,1,0\n1,0,2\n", columns={"observations": [0, 1], "actions": 2, "episode": None})
    assert data.actions.tolist() == [0, 0, 2]
    with pytest.raises(ValueError, match="Without a header, pass indices"):
        load_bytes(ROWS)


def test_result_does_not_depend_on_chunks(load_bytes, monkeypatch):
    text = "obs_code,obs_level,action,done\n007,1,1,0\n007,2,0,0\n\n\n7,2.5,1,0\nA,,1,0\nB,NA,0,0\nC,4,1,TRUE\n"
    text += "D,4,1,0\n" * 20
    expected = load_bytes(text)
    monkeypatch.setattr(delimited, "CHUNK_CELL_COUNT", 0)
    monkeypatch.setattr(delimited, "MIN_CHUNK_ROW_COUNT", 2)
    data = load_bytes(text)
    assert have_same_data(data, expected) and data.decode_observations()["obs_code"][0] == "007"
    with pytest.raises(ValueError, match="Row 30 has more cells"):
        load_bytes(text + "D,4,1,0,5,6\n")


@pytest.mark.parametrize("list_type", [pa.list_, pa.large_list, lambda item: pa.list_(item, 2)])
def test_parquet_lists_keep_dtype_and_empty_cells(tmp_path, list_type):
    def load_lists(cells, data_type):
        columns = {"obs": pa.array(cells, data_type), "action": [0.5] * 3, "episode": [[0], [0], [1]]}
        pq.write_table(pa.table(columns), tmp_path / "log.parquet", row_group_size=2)
        return load_dataset(tmp_path / "log.parquet")

    data = load_lists([[1, 2], [3, 4], [5, 6]], list_type(pa.float32()))
    assert data.observations.dtype == np.float32 and data[0].observations[:2].tolist() == [[1, 2], [3, 4]]
    assert load_lists([[[1], [2]]] * 3, list_type(pa.list_(pa.int64()))).observations[0].tolist() == [1, 2]
    data = load_lists([[1, 2], None, [5, 6]], pa.list_(pa.float64()))
    assert data.observations["numbers"][1].tolist() == [3, 4] and data.observations["missing"][1] == 1
    with pytest.raises(ValueError, match="Row 1, column 'obs': it has 1 numbers, but the first row has 2"):
        load_lists([[1, 2], [3], [4, 5, 6]], pa.list_(pa.float64()))
    with pytest.raises(ValueError, match=r"Row 2, column 'obs': .* not a finite number"):
        load_lists([[1, 2], [3, 4], [5, None]], list_type(pa.float64()))


def test_parquet_keeps_range_index_and_categoricals(tmp_path):
    frame = pd.DataFrame({"zone": pd.Categorical(["b", "a"] * 400), "action": 0.5, "episode": 0}).rename_axis("day")
    frame.to_parquet(tmp_path / "log.parquet", row_group_size=300)
    data = load_dataset(tmp_path / "log.parquet", observation_keys=["day", "zone"])
    assert data.decode_observations().iloc[-1].tolist() == [799, "a"]
    frame[:0].to_parquet(tmp_path / "log.parquet")
    with pytest.raises(ValueError, match="no rows"):
        load_dataset(tmp_path / "log.parquet", observation_keys="zone")


def test_dataset_shares_no_memory_with_its_data_frame():
    frame = FRAME.astype({"action": float})
    data = load_dataset(frame, observation_keys="obs_0")
    for name, array in ("obs_0", data.observations), ("action", data.actions), ("reward", data.rewards):
        assert not np.shares_memory(frame[name].to_numpy(), array)


@pytest.mark.parametrize("name", ["flat.csv", "flat.parquet", "lists.parquet"])
def test_peak_allocation_is_below_four_times_the_arrays(tmp_path, name):
    """Arrow's copy of a Parquet file is not traced. benchmarks/speed/tables.py measures the resident memory."""
    values = np.random.default_rng(0).random((12_000, 20)).round(4)
    frame = pd.DataFrame({"obs": list(values)}) if "lists" in name else pd.DataFrame(values).add_prefix("obs_")
    frame = frame.assign(action=0.5, episode=np.arange(len(frame)) // 1000)
    write = frame.to_csv if name.endswith(".csv") else frame.to_parquet
    write(tmp_path / name, index=False)
    load_dataset(tmp_path / name)
    tracemalloc.start()
    try:
        data = load_dataset(tmp_path / name)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 4 * data.observations.nbytes
