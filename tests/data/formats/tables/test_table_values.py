"""Categories, missing cells, logged action values and one-step logs."""

import gzip

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces

from sb3_rvs import load_dataset, mix, relabel
from sb3_rvs.data.episode_ends import resolve_fixed_length_ends

pytestmark = pytest.mark.filterwarnings("error")

ORDERS_CSV = """store,Stock,season,order,profit,allowed_0,allowed_4,allowed_8,probability
A,1,winter,8,2.5,1,1,1,0.5
A,9,summer,0,1.5,1,0,0,1
B,,winter,4,0.5,1,1,0,0.25
B,5,None,4,1.0,1,1,0,0.5
"""
COLUMNS = {
    "observations": ["stock", "season"],
    "actions": "order",
    "rewards": "profit",
    "episode": "store",
    "action_masks": "allowed_*",
    "propensities": "probability",
}
RAW = pd.DataFrame({"Stock": [1, 9, np.nan, 5], "season": ["winter", "summer", "winter", "None"]})


@pytest.fixture
def load_csv(tmp_path):
    def load_csv(text=ORDERS_CSV, columns=None, **options):
        (path := tmp_path / "orders.csv").write_text(text)
        return load_dataset(path, columns=COLUMNS | (columns or {}), **options)

    return load_csv


def load_frame(columns=None, options=None, **cells):
    frame = pd.DataFrame({"action": 0.5, "episode": 0} | cells)
    return load_dataset(frame, columns={"observations": "*"} | (columns or {}), **options or {})


def test_table_is_encoded_and_decoded(load_csv):
    data = load_csv()
    assert data.observation_space["categories"] == spaces.MultiDiscrete([4])
    assert {key: rows[:2].ravel().tolist() for key, rows in data[1].observations.items()} == {
        "numbers": [5, 5],  # The median replaces the missing cell, which only the indicator tells from a real 5.
        "missing": [1, 0],
        "categories": [2, 0],
    }
    assert data.action_space == spaces.Discrete(3) and data.actions.tolist() == [2, 0, 1, 1]
    assert data.decode_actions().tolist() == [8, 0, 4, 4] and data.encode_actions([0, 8]).tolist() == [0, 2]
    assert data.action_masks[1].tolist() == [True, False, False] and data.propensities.tolist() == [0.5, 1, 0.25, 0.5]
    pd.testing.assert_frame_equal(data.decode_observations(), RAW, check_dtype=False)
    assert relabel(data, lambda observations, actions, _: -actions).rewards.tolist() == [-8, 0, -4, -4]
    with pytest.raises(ValueError, match="include 5, but the known actions are 0, 4, 8"):
        data.encode_actions([5])


def test_encoding_survives_transforms_and_files(load_csv, tmp_path):
    data = load_csv(cache=tmp_path / "cache")
    data.save(tmp_path / "saved")
    rejoined = data.select([0]).join(data.select([1]))
    for copy in data, load_dataset(tmp_path / "saved"), rejoined, mix([data], [1]), data.map(lambda episode: episode):
        pd.testing.assert_frame_equal(copy.decode_observations(), RAW, check_dtype=False)
        assert copy.decode_actions().tolist() == [8, 0, 4, 4] and copy.observation_space == data.observation_space


def test_join_maps_categories_and_actions_by_value(load_csv):
    other = "season,stock,store,order,profit,allowed_2,allowed_8,probability\n"
    other += "autumn,100,C,2,1,1,0,1\nwinter,7,C,8,1,1,1,1"
    joined = load_csv().join(load_csv(other, {"observations": ["season", "stock"]}))
    assert joined.decode_observations()["season"].tolist() == [*RAW["season"], "autumn", "winter"]
    assert joined.decode_actions().tolist() == [8, 0, 4, 4, 2, 8] and joined.action_values == [[0, 2, 4, 8]]
    assert joined.action_masks[[0, 5]].tolist() == [[True, False, True, True], [False, True, False, True]]
    assert joined[1].observations["numbers"][0] == 5  # The second table does not change the median.


def test_files_of_a_directory_share_their_categories(tmp_path):
    for index, (fault, action) in enumerate([("none", "off"), ("leak", "standby"), ("leak", "standby")]):
        with gzip.open(tmp_path / f"{index}.csv.gz", "wt") as file:
            file.write(f"obs,action\n{fault},{action}\n")
    data = load_dataset(tmp_path)
    assert data.decode_observations()["obs"].tolist() == ["none", "leak", "leak"]
    assert data.decode_actions().tolist() == ["off", "standby", "standby"]
    (tmp_path / "3.csv").write_text("obs,action\n1.5,off\n2.5,off\n")
    with pytest.raises(ValueError, match="'obs' has numbers in some files and text in others"):
        load_dataset(tmp_path)


@pytest.mark.parametrize(
    ("actions", "names", "values", "flags"),
    [
        (["wait", "repair"], ["can wait", "can replace", "can repair"], ["wait", "replace", "repair"], [1, 0, 1]),
        ([8, 0], ["ok8", "ok4", "ok0"], [0, 4, 8], [1, 0, 1]),
        ([2, -2], ["a_2", "a_0", "a_-2"], [-2, 0, 2], [1, 0, 1]),
        ([0.5, 2.0], ["0.5 ok", "1 ok", "2 ok"], [0.5, 1, 2], [1, 0, 1]),
        ([10, 30], ["mask_0", "mask_1"], [10, 30], [1, 1]),
    ],
)
def test_mask_columns_line_up_with_the_actions(actions, names, values, flags):
    masks = {name: [index != 1 or len(names) == 2] * 2 for index, name in enumerate(names)}
    data = load_frame({"action_masks": names}, obs=[1, 2], action=actions, **masks)
    assert data.action_values == [values] and data.decode_actions().tolist() == actions
    assert data.action_masks[0].tolist() == flags


def test_boolean_words_are_kept_as_the_names_of_0_and_1():
    data = load_frame(obs=[1, 2], action=["ON", "OFF"])
    assert data.actions.tolist() == [1, 0] and data.decode_actions().tolist() == ["ON", "OFF"]
    for options in {"action_space": spaces.Discrete(2)}, {"discrete": False}:
        assert load_frame(options=options, obs=[1, 2], action=["ON", "OFF"]).decode_actions().ravel().tolist() == [1, 0]
    assert load_frame(obs=[1, 2, 3], action=["on", "ON", "off"]).decode_actions().tolist() == [1, 1, 0]


def test_consecutive_actions_have_no_codes():
    data = load_frame({"action_masks": "m?"}, obs=[1, 2], action=[1, 2], m1=True, m2=True, m3=False)
    assert data.action_space == spaces.Discrete(3, start=1) and data.action_values is None


def test_declared_spaces_get_the_logged_numbers(load_csv):
    data = load_csv(columns={"observations": "profit", "rewards": None}, action_space=spaces.Discrete(9))
    assert data.actions.tolist() == [8, 0, 4, 4] and np.flatnonzero(data.action_masks[2]).tolist() == [0, 4]
    data = load_frame(options={"observation_space": spaces.Discrete(50)}, store_id=[40, 7])
    assert data.observations.tolist() == [40, 7, 7]
    with pytest.raises(ValueError, match="'stock' is empty in row"):
        load_csv(observation_space=spaces.Box(0, 9, (2,)))
    with pytest.raises(ValueError, match="actions are text"):
        load_frame(options={"action_space": spaces.Discrete(2)}, obs=[1, 2], action=["wait", "repair"])


@pytest.mark.parametrize(
    ("cells", "columns", "categorical"),
    [
        ({"store_id": [9, 3], "storeId": [1, 2], "paid": [1, 2], "pump id": [0.5, 1]}, {}, ["store_id", "storeid"]),
        ({"store_id": [9, 3], "zone": [1, 2]}, {"categories": "zone"}, ["zone"]),
        ({"store_id": [9, 3]}, {"categories": None}, []),
        ({"zone": pd.Categorical([9, 3])}, {}, ["zone"]),
        ({"state": np.arange(60) % 30}, {}, ["state"]),
        ({"stock": np.arange(60) % 30}, {}, []),
        ({"order_id": np.arange(60)}, {}, []),
        ({"open": ["yes", "no"], "level": ["1.5", "N/A"]}, {}, []),
    ],
)
def test_which_columns_are_categories(cells, columns, categorical):
    encoding = load_frame(columns, **cells).metadata.get("observation_encoding", {})
    assert list(encoding.get("categories", ())) == categorical


def test_declared_categories_keep_leading_zeros(load_csv):
    data = load_csv(
        ORDERS_CSV.replace("winter", "007").replace("summer", "7").replace("None", ""), {"categories": "season"}
    )
    assert data.decode_observations()["season"].tolist() == ["007", "7", "007", None]


def test_next_observations_share_the_encoding():
    data = load_frame(mode=["b", "c"], next_mode=["c", "a"], level=[1, 2], next_level=[2, None])
    assert data.decode_observations(data.observations).fillna(-1).to_numpy().tolist() == [["b", 1], ["c", 2], ["a", -1]]


@pytest.mark.parametrize(
    ("cells", "columns", "message"),
    [
        ({"note": [f"note {i}" for i in range(60)]}, {}, "'note' has 60 distinct values in 60 rows"),
        ({"key": np.arange(10_001)}, {"categories": "key"}, "10001 distinct values"),
        ({"load": ["45%", "50%"]}, {}, "'45%' is not a number"),
        ({"level": ["1.5", "l.5", "2"]}, {}, "Row 1, column 'level': 'l.5' is not a number"),
        ({"obs": [1, 2], "action": ["wait", None]}, {}, "Row 1, column 'action': the cell is empty"),
        ({"obs": [1], "zone": 1}, {"observations": "obs", "categories": "zone"}, "no observation or action"),
        ({"obs": [1, 2], "action": ["a", "b"], "m0": 1, "m1": 1}, {"action_masks": "m?"}, "do not name the actions"),
        ({"x": [1, None]}, {"observations": {"achieved_goal": "x"}}, "Row 1, column 'x': the cell is empty"),
    ],
)
def test_unusable_columns_raise(cells, columns, message):
    with pytest.raises(ValueError, match=message):
        load_frame(columns, **cells)


def test_invalid_decisions_name_the_row_of_the_file(load_csv):
    with pytest.raises(ValueError, match="Row 4, column 'order': 'action_masks' forbids this action"):
        load_csv(ORDERS_CSV.replace("0.5,1,1,0", "0.5,1,0,1"))
    with pytest.raises(ValueError, match=r"Row 4, column 'probability': .*\(0, 1\], not 25"):
        load_csv(ORDERS_CSV.replace("0.25", "25"))


def test_each_row_can_be_an_episode(load_csv):
    data = load_csv(columns={"episode": "row"})
    assert data.episode_lengths.tolist() == [1] * 4 and data.terminations.all()
    assert not (data.episode_end_unknown | data.episode_partial | data.truncations).any()
    assert not load_csv(columns={"episode": "row"}, episode_end="truncated").terminations.any()


@pytest.mark.parametrize(
    ("cells", "is_resolved"),
    [
        ({"level": [1, 5, 3, 4, 2, 6]}, True),
        ({"days_left": [2, 1, 0, 2, 1, 0]}, False),
        ({"shift": ["a", "c", "b", "a", "c", "b"]}, False),
        ({"level": [1, 5, 3, 4, 2, 6], "episode": [0, 0, 1, 1, 1, 1]}, False),
    ],
)
def test_fixed_length_ends_are_truncations_unless_a_clock_shows_them(cells, is_resolved):
    data = resolve_fixed_length_ends(load_frame(**{"episode": [0, 0, 0, 1, 1, 1]} | cells))
    assert data.episode_end_unknown.tolist() == [not is_resolved] * 2 and not data.terminations.any()
