"""``predict`` reads the masks from the columns in which the model's table had them."""

import io

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from helpers import NoiseEnv, make_small_model

from sb3_rvs import BC, CQL, AutoLearner, load_dataset

ORDERS = np.array([0, 4, 8, 8, 0, 4])
IS_ORDERED = ORDERS[:, None] == [0, 4, 8]
# Each row allows only its logged action, and the observations are all equal. sold_* are flags, but no masks.
TABLE = pd.DataFrame(
    {"stock": 0.5, "season": "winter", "order": ORDERS, "reward": 1.0, "flags": IS_ORDERED.tolist()}
    | {f"Allowed {order}": order == ORDERS for order in (8, 0, 4)}
    | {f"sold_{order}": order != ORDERS for order in (0, 4, 8)}
)
COLUMNS = {"observations": ["stock", "season"], "actions": "order", "episode": "row"}
NAMES = ["Allowed 8", "Allowed 0", "Allowed 4"]


def make_model(table=TABLE, algorithm=BC, env=None, **columns):
    data = load_dataset(table, columns=COLUMNS | {"action_masks": NAMES} | columns)
    make_small_model(algorithm, env, data).save(file := io.BytesIO())
    return algorithm.load(file)


def predict_actions(model, observation, **kwargs):
    return model.predict(observation, **kwargs)[0].tolist()


@pytest.mark.parametrize(("algorithm", "masks"), [(BC, NAMES), (CQL, "flags"), (AutoLearner, "allowed_*")])
def test_masks_are_read_from_any_container(algorithm, masks):
    model = make_model(algorithm=algorithm, action_masks=masks)
    for table in TABLE, TABLE.iloc[:, ::-1], TABLE.to_dict("list"):
        assert predict_actions(model, table) == ORDERS.tolist()
    assert predict_actions(model, TABLE.iloc[2]) == predict_actions(model, TABLE.iloc[2].to_dict()) == 8
    assert predict_actions(model, TABLE, action_masks=[False, True, False]) == [4] * 6


def test_masks_are_converted_to_the_action_space_of_an_environment():
    model = make_model(env=NoiseEnv(spaces.Box(0, 1, (1,)), spaces.Discrete(9)), observations="stock")
    assert predict_actions(model, TABLE) == ORDERS.tolist()


def test_masks_of_several_action_columns():
    table = TABLE.assign(shift=["day", "night"] * 3, on_night=[0, 1] * 3, on_day=[1, 0] * 3)
    model = make_model(table, actions=["order", "shift"], action_masks=[*NAMES, "on_night", "on_day"])
    assert predict_actions(model, table) == table[["order", "shift"]].to_numpy().tolist()


@pytest.mark.parametrize(
    ("observation", "message"),
    [
        (TABLE[["stock", "season", "sold_0", "sold_4", "sold_8"]], r"lacks the columns \['allowed_8', 'allowed_0', "),
        (TABLE.drop(columns="Allowed 4"), r"lacks the columns \['allowed_4'\]"),
        ([0.5, "winter"], "or pass action_masks="),
        (TABLE.assign(**{"Allowed 0": np.nan}), "only flags.*'allowed_0'"),
    ],
)
def test_missing_or_invalid_mask_columns_raise(observation, message):
    with pytest.raises(ValueError, match=message):
        make_model().predict(observation)


def test_mask_columns_that_lack_a_joined_action_are_not_used():
    first = load_dataset(TABLE[ORDERS < 8], columns=COLUMNS | {"action_masks": NAMES[1:]})
    model = make_small_model(BC, None, first.join(load_dataset(TABLE, columns=COLUMNS | {"action_masks": NAMES})))
    with pytest.raises(ValueError, match="needs action_masks="):
        model.predict(TABLE)
    assert predict_actions(model, TABLE, action_masks=TABLE[NAMES]) == ORDERS.tolist()
