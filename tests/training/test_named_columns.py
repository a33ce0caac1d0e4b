"""predict and set_goal match pandas inputs by column name."""

import io

import numpy as np
import pandas as pd
import pytest
from helpers import make_log, make_small_model

from sb3_rvs import BC, AtomsOfBehavior, RvSG, load_dataset

VALUES = np.random.default_rng(0).normal(size=(12, 4))
TABLE = pd.DataFrame({"note": "text", "POSITION": list(VALUES[:, 1:3]), "b": VALUES[:, 3], "Tank Level": VALUES[:, 0]})
LAYOUT = {"tank_level": [0, 1], "position": [1, 3], "b": [3, 4]}


def make_model(algorithm=BC, observations=VALUES, metadata=None, **kwargs):
    dataset, file = load_dataset(make_log(observations=observations, next_observations=None)), io.BytesIO()
    dataset.metadata |= metadata or {"observation_columns": LAYOUT}
    make_small_model(algorithm, dataset=dataset, **kwargs).save(file)
    return algorithm.load(file)


def assert_equal_actions(model, *inputs):
    np.testing.assert_array_equal(*(model.predict(x, deterministic=True)[0] for x in inputs), strict=True)


@pytest.mark.parametrize("algorithm", [BC, AtomsOfBehavior])
def test_predict_matches_columns_by_name(algorithm):
    model = make_model(algorithm)
    assert_equal_actions(model, TABLE, VALUES)
    assert_equal_actions(model, TABLE.iloc[2], VALUES[2])
    if algorithm is AtomsOfBehavior:
        np.testing.assert_equal(model.predict_atoms(TABLE), model.predict_atoms(VALUES))


def test_series_of_the_only_column_is_a_batch():
    model = make_model(observations=VALUES[:, 3:], metadata={"observation_columns": {"b": [0, 1]}})
    assert_equal_actions(model, TABLE["b"], VALUES[:, 3:])


@pytest.mark.parametrize(
    ("table", "message"),
    [
        (TABLE.drop(columns="b"), r"lacks the columns \['b'\]"),
        (TABLE.assign(B=1), "More than one column"),
        (TABLE.assign(POSITION=1), "'position' must hold 2 number"),
        (TABLE.assign(b="high"), "'b' must hold 1 number"),
    ],
)
def test_invalid_columns_raise(table, message):
    with pytest.raises(ValueError, match=message):
        make_model().predict(table)


def test_column_groups_are_matched_by_name():
    groups = {"first": {"tank_level": [0, 1], "position": [1, 3]}, "second": {"b": [0, 1]}}
    observations = {"first": VALUES[:, :3], "second": VALUES[:, 3:]}
    model = make_model(observations=observations, metadata={"observation_column_groups": groups})
    assert_equal_actions(model, TABLE, observations)
    assert_equal_actions(model, {"first": TABLE, "second": VALUES[:, 3:]}, observations)


@pytest.mark.parametrize(("goal_columns", "names"), [(None, list(TABLE)), ([3, 0], ["Tank Level", "b"])])
def test_set_goal_matches_columns_by_name(goal_columns, names):
    model = make_model(RvSG, replay_buffer_kwargs={"goal_columns": goal_columns})
    model.set_goal(TABLE[names].iloc[5])
    np.testing.assert_array_equal(model.goal, VALUES[5, goal_columns or slice(None)])


def test_set_goal_accepts_either_goal_group():
    groups = {"achieved_goal": {"x": [0, 1], "y": [1, 2]}, "desired_goal": {"u": [0, 1], "v": [1, 2]}}
    observations = {"achieved_goal": VALUES[:, :2], "desired_goal": VALUES[:, 2:]}
    model = make_model(RvSG, observations, {"observation_column_groups": groups})
    for goal in ({"y": 2, "x": 1}, {"v": 2, "u": 1}):
        model.set_goal(pd.Series(goal))
        assert model.goal.tolist() == [1, 2]
    with pytest.raises(ValueError, match="ambiguous"):
        model.set_goal(pd.Series(0, list("xyuv")))
