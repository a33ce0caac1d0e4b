"""CSV and Parquet logs, including the dialects that spreadsheets export."""

import io
import json

import gymnasium as gym
import numpy as np
import onnx
import pandas as pd
import pytest
from gymnasium import spaces
from helpers import ReachEnv, have_same_data, make_small_model

from sb3_rvs import BC, TD3BC, collect, load_dataset
from sb3_rvs.cli.main import main

pytestmark = pytest.mark.filterwarnings("error")

CLEAN_CSV = """episode,step,obs_0,obs_1,action,reward,terminal,note
1,0,1234.5,-0.25,0.5,1.0,0,start
1,1,1240.75,0.5,0.25,0.5,0,warm
1,2,1251.0,0.75,-0.5,2.5,1,hot
2,0,980.5,1.5,0.75,-1.0,0,start
2,1,991.25,-2.5,0.1,0.0,0,fine
"""
HEADER, *ROWS = CLEAN_CSV.splitlines()
GERMAN_CSV = CLEAN_CSV.replace(",", ";").replace(".", ",")


@pytest.fixture
def load_csv(tmp_path):
    def load_csv(text, file_encoding="utf-8", **options):
        (path := tmp_path / "log.CSV").write_bytes(text.encode(file_encoding))
        return load_dataset(path, **options)

    return load_csv


def join_lines(*rows):
    return "\n".join(rows) + "\n"


def test_clean_csv(load_csv):
    data = load_csv(CLEAN_CSV)
    assert data[0].observations.tolist() == [[1234.5, -0.25], [1240.75, 0.5], [1251, 0.75], [1251, 0.75]]
    assert data.actions.ravel().tolist() == [0.5, 0.25, -0.5, 0.75, 0.1]
    assert data.episode_returns.tolist() == [4, -1]
    assert data.terminations.tolist() == [0, 0, 1, 0, 0] and data.truncations.tolist() == [0, 0, 0, 0, 1]
    assert data.final_observation_missing.all()


DIALECTS = {
    "semicolons": CLEAN_CSV.replace(",", ";"),
    "tabs": CLEAN_CSV.replace(",", "\t"),
    "bars and spaces": CLEAN_CSV.replace(",", " | "),
    "decimal commas": GERMAN_CSV,
    "grouped thousands": GERMAN_CSV.replace("1234,5", "1.234,5").replace("1240", "1\N{NO-BREAK SPACE}240"),
    "quoted thousands": CLEAN_CSV.replace("1234.5", '"1,234.5"'),
    "capitals and spaces": join_lines(HEADER.title().replace("_", " "), *ROWS),
    "byte-order mark": "\N{BYTE ORDER MARK}" + CLEAN_CSV,
    "windows": CLEAN_CSV.replace("\n", "\r\n"),
    "old mac": CLEAN_CSV.replace("\n", "\r"),
    "empty rows": join_lines("", HEADER, "", *ROWS[:2], ",,,,,,,", "  ", *ROWS[2:], ",,,"),
    "titles": join_lines("sep=,", '"Line 2,\nnight shift",,,,,,,', "state, action and reward", "", HEADER, *ROWS),
    "a row index": pd.read_csv(io.StringIO(CLEAN_CSV)).to_csv(),
    "columns reversed": join_lines(*(",".join(row.split(",")[::-1]) for row in (HEADER, *ROWS))),
    "words as flags": CLEAN_CSV.replace(",0,s", ",no,s").replace(",1,h", ",TRUE,h"),
    "a typographic minus": CLEAN_CSV.replace("-", "\N{MINUS SIGN}"),
    "trailing separators": join_lines(HEADER, *(row + "," for row in ROWS)),
    "merged ids": join_lines(HEADER, *(row if row[2] == "0" else row[1:] for row in ROWS)),
    "numpy's header": "# " + CLEAN_CSV,
    "other names": CLEAN_CSV.replace("terminal", "Is Terminal?").replace("note", "obs_id"),
    "a note of two lines": CLEAN_CSV.replace("warm", '"warm,\nand dry"'),
    "a counter for ids": join_lines(HEADER, *ROWS).replace("episode", "x"),
}


@pytest.mark.parametrize("dialect", DIALECTS)
def test_csv_dialect_equals_clean_csv(load_csv, dialect):
    assert have_same_data(load_csv(DIALECTS[dialect]), load_csv(CLEAN_CSV))


INVALID_FILES = {
    "Row 3, column 'reward': the cell is empty": CLEAN_CSV.replace("0.5,0,warm", ",0,warm"),
    "Row 5, column 'reward': '#DIV/0!' is not a number": "Title\n\n" + CLEAN_CSV.replace("0.5,0,w", "#DIV/0!,0,w"),
    "Row 2, column 'obs_0': inf is not a finite": CLEAN_CSV.replace("1234.5", "inf"),
    "Row 2, column 'obs_0': 'degC' is not": join_lines(HEADER, ",,degC,bar,%,,,", *ROWS),
    "Row 7, column 'obs_0': 'obs_0' is not": CLEAN_CSV + CLEAN_CSV,
    "Row 4, column 'terminal': a flag must be 0 or 1, not 2": CLEAN_CSV.replace(",1,hot", ",2,hot"),
    "Row 3 has more cells": CLEAN_CSV.replace("1240.75", "1240,75"),
    "Row 6, column 'action': the cell is empty": CLEAN_CSV[:-16],
    "'Total' is a summary row": CLEAN_CSV + "Total,4,5,6,7,8,1,\n",
    "'0.25' lacks the decimal mark ','": GERMAN_CSV.replace(";0,25", ";0.25"),
    "'1,234' may be 1234 or 1.234": "obs;action;done\n1,234;1;0\n7;0;1\n",
    "'1.234' may be 1.234 or 1234": "obs;action;done\n" + "900;1;0\n" * 3000 + "1.234;1;1\n",
    "Row 303 has more cells": "A title\nobs,action,done\n" + "1,1,0\n" * 300 + "1,5,1,5,0\n",
    "Row 3 has a quotation mark": CLEAN_CSV.replace("warm", '"5 inch').replace("fine", '"y'),
    "'obs', 'obs2'. may or may not all be observations": "obs,obs2,action,done\n1,2,3,1\n",
    "Row 3, column 'step': the episode has this time twice": "step,obs,action,done\n0,1,2,0\n0,5,2,0\n",
    "Row 3, column 'env_id': it changes": "env_id,obs,action,done\n0,1,2,0\n1,5,2,0\n",
    "Row 3, column 'time': time decreases": "time;obs;action;done\n03.01.2024 10:00;1;2;0\n02.01.2024 10:00;1;2;0\n",
    "Row 3, column 'Time .UTC.': time decreases": "Time (UTC),obs,action,done\n2024-01-02,1,2,0\n2024-01-01,1,2,0\n",
    "Row 4, column 'step': time decreases": "step,obs,action,done\n,1,2,0\n2,1,2,0\n1,1,2,0\n",
    "More than one column is named 'obs_0'": CLEAN_CSV.replace("obs_1", "Obs 0"),
    "No column matches the default names for actions.*'valve'.*'note'": "A title\n"
    + CLEAN_CSV.replace("action", "valve"),
    "No column shows where episodes end": "obs,action\n1,2\n3,4\n",
    "'end_of_episode' seems to mark": "obs,action,done,end_of_episode\n1,2,0,0\n3,4,0,1\n5,6,0,0\n7,8,0,0\n",
    "Row 5, column 'episode': the id '1' reappears": join_lines(HEADER, *ROWS[:2], *ROWS[3::-1][:2]),
    "Row 3, column 'step': time decreases": join_lines(HEADER, *ROWS[::-1]),
    "no rows below the header": HEADER,
    "It is empty": "",
}


@pytest.mark.parametrize("message", INVALID_FILES)
def test_invalid_or_ambiguous_csv_raises(load_csv, message):
    with pytest.raises(ValueError, match=rf"Cannot read .*log\.CSV: .*{message}"):
        load_csv(INVALID_FILES[message])


def test_decimal_and_encoding_options(load_csv):
    text = "obs °C;action;done\n1,234;1;1\n"
    assert (
        load_csv(text, decimal=",").observations[0, 0] == 1.234
        and load_csv(text, decimal=".").observations[0, 0] == 1234
    )
    with pytest.raises(ValueError, match=r"column name 'obs .C' is not UTF-8.*cp1252"):
        load_csv(text, "cp1252", decimal=",")
    assert load_csv(text, "utf-16", decimal=",", encoding="utf-16").metadata["observation_columns"] == {
        "obs_°c": [0, 1]
    }


PLANT_CSV = """Run,Time,Level [m],T10,T2,Valve,next T2,Profit
007,2024-01-01 10:00:01,1.5,10,2,0.2,3,1
007,2024-01-01 10:00:00,2.5,11,3,0.4,4,2
7,2024-01-01 11:00:00,3.5,12,4,0.6,5,3
"""
ROLES = {"actions": "valve", "rewards": "Profit", "episode": "RUN", "time": "time"}


def test_columns_by_name_and_by_pattern(load_csv):
    data = load_csv(PLANT_CSV, columns=ROLES | {"observations": ["t*", "Level [m]"]})
    assert data.episode_lengths.tolist() == [2, 1]
    assert data[0].observations[:2].tolist() == [
        [3, 11, 2.5],
        [2, 10, 1.5],
    ]  # Rows are sorted by time, and T2 precedes T10.
    wildcard_data = load_csv(PLANT_CSV, columns=ROLES, observation_keys="*")
    assert list(wildcard_data.metadata["observation_columns"]) == ["level_[m]", "t10", "t2"]
    frame = pd.DataFrame({"Unnamed: 0": [0], "T": 1, "nextT": 2, "new_part": 3, "action": 4, "done": 1})
    assert load_dataset(frame, observation_keys="*").observations.tolist() == [[1, 3], [1, 3]]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"observations": ["T2", "valve"]}, "both an observation and an action"),
        ({"observations": "pressure*"}, r"matches 'pressure\*'.*'Level \[m\]'"),
        ({"observations": "Level*", "rewards": "T*"}, "'rewards' takes one column"),
        ({"states": "T2"}, "keys among"),
        ({"observations": "T2", "actions": {"a": "Valve"}}, "not a dict"),
        ({"observations": "Time", "time": None}, "'2024-01-01 10:00:01' is not a number"),
    ],
)
def test_invalid_columns_option_raises(load_csv, columns, message):
    with pytest.raises(ValueError, match=message):
        load_csv(PLANT_CSV, columns=ROLES | columns)


def test_observation_keys_with_observations_in_columns_raises(load_csv):
    with pytest.raises(ValueError, match=r"observation_keys and columns\['observations'\].*Pass only one"):
        load_csv(CLEAN_CSV, columns={"observations": "obs_0"}, observation_keys="obs_1")


def test_named_time_column_sorts_and_deinterleaves_rows(load_csv):
    for order in ((2, 1, 0, 4, 3), (0, 3, 1, 4, 2)):
        assert have_same_data(
            load_csv(join_lines(HEADER, *(ROWS[i] for i in order)), columns={"time": "step"}), load_csv(CLEAN_CSV)
        )
    with pytest.raises(ValueError, match="this time twice"):
        load_csv(join_lines(HEADER, *ROWS[::-1], *ROWS), columns={"time": "step"})
    text = "env,episode,step,obs,action\n0,0,0,1,.5\n1,0,0,7,.5\n0,0,1,2,.5\n1,1,1,9,.5\n"
    data = load_csv(text, columns={"episode": ["env", "episode"], "time": "step"})
    assert [episode.observations[:-1].ravel().tolist() for episode in data] == [[1, 2], [7], [9]]


@pytest.mark.parametrize(
    "times",
    [
        ["31/01/2024 23:59", "01/02/2024 00:00", "01/02/2024 00:00"],
        ["01/31/2024 11:59 PM", "02/01/2024 12:00 AM", "02/02/2024 12:00 AM"],
        ["morning", "noon", "evening"],
        pd.to_timedelta([1, 2, 3], "s"),
        pd.to_datetime([1, None, 3], unit="s", utc=True),
    ],
)
def test_ordered_times_in_any_format_are_accepted(times):
    assert len(load_dataset(pd.DataFrame({"time": times, "obs": 1.0, "action": 0.5, "done": False}))) == 1


def test_counter_restart_and_sb3_flag_mark_truncation(load_csv):
    text = "step,obs,action,done\n0,1,.5,0\n1,1,.5,0\n0,1,.5,0\n1,1,.5,1\n"
    flagged = "obs,action,done,TimeLimit.truncated\n1,.5,0,0\n1,.5,1,1\n1,.5,0,0\n1,.5,1,0\n"
    assert load_csv(text).episode_terminated.tolist() == load_csv(flagged).episode_terminated.tolist() == [False, True]


def test_flags_or_time_limit_split_table_without_ids(load_csv):
    assert load_csv(CLEAN_CSV.replace("episode", "x")).episode_lengths.tolist() == [3, 2]
    text = "obs,action\n" + "1,0.5\n" * 7
    assert load_csv(text, columns={"episode": None}).episode_lengths.tolist() == [7]
    assert load_csv(text, columns={"episode": None}, time_limit=3).episode_lengths.tolist() == [3, 3, 1]
    assert load_csv(CLEAN_CSV, time_limit=2).episode_lengths.tolist() == [3, 2]


def test_next_values_and_action_probabilities_are_not_inputs(load_csv):
    data = load_csv("state_a,state_a_next,action,action_prob,done\n1,2,0,0.9,0\n\n2,3,1,0.8,1\n")
    assert data.observations.tolist() == [[1], [2], [3]] and not data.final_observation_missing.any()
    assert data.action_space == spaces.Discrete(2)


def test_integer_actions_are_discrete_only_with_few_values(load_csv):
    text = "obs,action,reward,done\n1,0,1,0\n2,4,1,1\n"
    with pytest.raises(ValueError, match="action_space="):
        make_small_model(TD3BC, None, load_csv(text))
    make_small_model(TD3BC, None, load_csv(text, action_space=spaces.Box(0, 100, (1,)))).learn(2)
    for continuous_data in load_csv(text.replace("4", "4.0")), load_csv(text, discrete=False):
        assert isinstance(continuous_data.action_space, spaces.Box)
    assert load_csv(text.replace("4", "85.0"), discrete=True).action_space == spaces.Discrete(86)
    assert load_csv("obs,action,done\n1,OFF,0\n2,ON,1\n").action_space == spaces.Discrete(2)


def test_parquet_frames_and_lists_in_cells(load_csv, tmp_path):
    clean, frame = load_csv(CLEAN_CSV), pd.read_csv(io.StringIO(CLEAN_CSV))
    original = frame.copy()
    assert have_same_data(load_dataset(frame), clean) and frame.equals(original)
    frame["observation"] = frame[["obs_0", "obs_1"]].to_numpy().tolist()
    frame = frame.drop(columns=["obs_0", "obs_1"]).set_index(["episode", "step"])
    frame.to_parquet(path := tmp_path / "log.parquet")
    assert have_same_data(load_dataset(path), clean) and have_same_data(load_csv(frame.to_csv()), clean)
    assert load_dataset(path).metadata["observation_columns"] == {"observation": [0, 2]}
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(ValueError, match=r"Cannot read .*log\.parquet"):
        load_dataset(path)


def test_each_file_of_directory_ends_episode(tmp_path):
    (tmp_path / "run10").mkdir()
    (tmp_path / "run10/log.csv").write_text("action;obs_y;obs_x\n0,5;6;5\n")
    (tmp_path / "run2.csv").write_text("obs_x,obs_y,action\n1,2,0.1\n3,4,0.2\n")
    (tmp_path / "notes.txt").write_text("Tuesday")
    data = load_dataset(tmp_path)
    assert [episode.observations[:-1].tolist() for episode in data] == [[[1, 2], [3, 4]], [[5, 6]]]
    (tmp_path / "run11.csv").write_text("obs_x,action\n1,0.1\n")
    with pytest.raises(ValueError, match=r"run11\.csv: .*'obs_y'"):
        load_dataset(tmp_path)


def test_model_preserves_column_order(load_csv, tmp_path):
    make_small_model(BC, None, load_csv("obs_x,obs_y,act_u,act_v,done\n1,2,.1,.2,0\n3,4,.3,.4,1\n")).save(
        tmp_path / "bc"
    )
    model = BC.load(tmp_path / "bc", dataset=load_csv("obs_y,obs_x,act_u,act_v,done\n6,5,.1,.2,1\n"))
    assert model.dataset.observations[0].tolist() == [5, 6]
    metadata = {entry.key: json.loads(entry.value) for entry in onnx.load(model.export(tmp_path / "bc")).metadata_props}
    assert (
        metadata["observation_columns"] == {"obs_x": [0, 1], "obs_y": [1, 2]} and "act_u" in metadata["action_columns"]
    )
    with pytest.raises(ValueError, match=r"another order.*\['act_u', 'act_v'\]"):
        model.set_dataset(load_csv("obs_x,obs_y,act_v,act_u,done\n5,6,.2,.1,1\n"))


def test_dict_of_columns_matches_goal_env():
    data = collect(ReachEnv(), "random", 20, seed=0)
    arrays = {key: rows[:-1] for key, rows in data.observations.items()} | {"action": data.actions}
    frame = pd.DataFrame({f"{key}_{i}": rows[:, i] for key, rows in arrays.items() for i in (0, 1)})
    columns = {"observations": {key: f"{key}_*" for key in data.observations}, "episode": None}
    loaded = load_dataset(frame, ReachEnv(), columns=columns)
    assert np.array_equal(loaded.observations["desired_goal"][:-1], arrays["desired_goal"])
    assert loaded.observation_space == ReachEnv().observation_space


def test_cli_converts_table_for_training_with_env(tmp_path, capsys):
    (path := tmp_path / "log.csv").write_text(PLANT_CSV)
    options = "--column observations level* t? t10 --column actions valve --column episode run --column time".split()  # noqa: SIM905
    assert main(["convert", str(path), str(tmp_path / "data"), *options]) == 0
    assert main(["inspect", str(tmp_path / "data")]) == 0
    assert "1:2  t2" in (output := capsys.readouterr().out) and "0:1  valve" in output
    model = make_small_model(BC, gym.make("Pendulum-v1"), tmp_path / "data").learn(2)
    assert model.dataset.episode_lengths.tolist() == [2, 1]
