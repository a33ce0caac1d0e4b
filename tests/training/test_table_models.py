"""A model that learned from a table takes the table's values and returns its actions, also as an ONNX graph."""

import io

import gymnasium as gym
import numpy as np
import onnxruntime
import pandas as pd
import pytest
from gymnasium import spaces
from helpers import make_small_model
from stable_baselines3 import SAC
from stable_baselines3.common.evaluation import evaluate_policy

from sb3_rvs import BC, AtomsOfBehavior, RvSG, load_dataset
from sb3_rvs.common.trees import take_rows
from sb3_rvs.data.columns.values import find_codes

pytestmark = [pytest.mark.filterwarnings("error::UserWarning:sb3_rvs"), pytest.mark.usefixtures("cached_onnx_registry")]

RNG = np.random.default_rng(0)
TABLE = pd.DataFrame(
    {
        "Stock Level": RNG.choice([1, 2, 3, np.nan], 200),
        "season": RNG.choice(["winter", "summer"], 200),
        "store_id": RNG.choice([17, 40, 900], 200),
        "price": RNG.random(200),
        "episode": np.arange(200) // 10,
    }
)
# An empty cell calls for another order than the median that replaces it.
TABLE["order"] = np.where(
    TABLE["Stock Level"].isna(), 8, 4 * ((TABLE["season"] == "winter") | (TABLE["store_id"] == 40))
)
NAMES = ["Stock Level", "season", "store_id", "price"]
COLUMNS = {"observations": NAMES, "actions": "order", "categories": ["store_id", "order"]}


def reload_model(model):
    model.save(file := io.BytesIO())
    return type(model).load(file)


def predict_actions(model, observation, **kwargs):
    return model.predict(observation, deterministic=True, **kwargs)[0].tolist()


def run_graph(session, table, **inputs):
    dtypes = {"tensor(float)": np.float32, "tensor(double)": np.float64, "tensor(int64)": np.int64}
    for value in session.get_inputs():
        if value.name in table:
            inputs[value.name] = np.array(table[value.name], dtypes.get(value.type, object))
    return session.run(["action"], inputs)[0]


@pytest.fixture(scope="module")
def model():
    """Store 5 has a code, but its only episode is not among those that the model is trained on."""
    table = pd.concat([TABLE, TABLE[:1].assign(store_id=5, episode=20)])
    data = load_dataset(table, columns=COLUMNS).select(range(20))
    return reload_model(
        BC("MlpPolicy", None, data, learning_rate=0.02, policy_kwargs={"net_arch": [16]}, seed=0).learn(80)
    )


def test_loaded_model_takes_raw_values_in_any_container(model):
    expected = TABLE["order"].tolist()
    assert predict_actions(model, TABLE) == predict_actions(model, TABLE[NAMES].to_numpy()) == expected
    assert predict_actions(model, TABLE.convert_dtypes()) == predict_actions(model, TABLE.to_dict("list")) == expected
    for row in TABLE.iloc[3], TABLE.iloc[3].to_dict(), TABLE[NAMES].iloc[3].tolist():
        assert predict_actions(model, row) == expected[3]


def test_values_that_the_data_lacks(model):
    with pytest.raises(ValueError, match=r"'season' has 'Winter', which the model's data lacks\. Use one of 'summer'"):
        model.predict(TABLE.assign(season="Winter"))
    with pytest.raises(ValueError, match="'season' has an empty cell"):
        model.predict(TABLE.assign(season=None))
    with pytest.raises(ValueError, match="'price' is empty in row 0"):
        model.predict(TABLE.assign(price=np.nan))
    for store_id in (5, 6):
        with pytest.raises(ValueError, match=rf"'store_id' has {store_id}, which .* lacks\. Use one of 17, 40, 900,"):
            model.predict(TABLE.assign(store_id=store_id))


def test_later_tables_are_mapped_by_value(model):
    table = TABLE[(TABLE["season"] == "winter") & (TABLE["store_id"] > 17)].dropna()
    data = model.data_for(load_dataset(table, columns={"observations": NAMES[::-1], "actions": "order"}))
    assert data.observation_space == model.observation_space and set(data.actions) == {1}
    pd.testing.assert_frame_equal(data.decode_observations(), table[NAMES].reset_index(drop=True), check_dtype=False)

    resumed, later = reload_model(model), TABLE.assign(season="autumn", **{"Stock Level": [np.nan, 50] * 100})
    with pytest.warns(UserWarning, match="'season' has 'autumn'"):
        resumed.set_dataset(load_dataset(later, columns=COLUMNS))
    assert resumed.dataset.observations["categories"][0, 0] == 2 and resumed.dataset.observations["numbers"][0, 0] == 2
    with pytest.raises(ValueError, match="'season' has 'autumn'"):
        reload_model(resumed).predict(later)
    assert len(predict_actions(reload_model(resumed.learn(1)), later)) == 200 == len(predict_actions(resumed, TABLE))
    with pytest.raises(ValueError, match="include 6, but the known actions are 0, 4, 8"):
        resumed.set_dataset(load_dataset(TABLE.assign(order=6), columns=COLUMNS))


def test_graph_takes_raw_columns(model, tmp_path):
    session = onnxruntime.InferenceSession(model.export(tmp_path / "policy"))
    assert [value.name for value in session.get_inputs()][:4] == NAMES
    assert run_graph(session, TABLE).tolist() == TABLE["order"].tolist()
    for store_id in (5, 6):
        with pytest.raises(Exception, match="unknown category in store_id"):
            run_graph(session, TABLE.assign(store_id=store_id))
    with pytest.raises(Exception, match="unknown category in season"):
        run_graph(session, TABLE.assign(season="Winter"))
    with pytest.raises(Exception, match="empty cell in price"):
        run_graph(session, TABLE.assign(price=np.nan))


def test_text_actions_come_back_as_text(tmp_path):
    table = TABLE.assign(task=np.where(TABLE["order"] > 0, "repair", "wait"), zone=TABLE["Stock Level"])
    columns = {"observations": ["zone"], "actions": ["task", "season"], "categories": "zone"}
    model = reload_model(make_small_model(BC, None, load_dataset(table, columns=columns)))
    actions = predict_actions(model, table)
    assert {task for task, _ in actions} <= {"repair", "wait"} and {x for _, x in actions} <= {"winter", "summer"}
    assert run_graph(onnxruntime.InferenceSession(model.export(tmp_path / "policy")), table).tolist() == actions


def test_masks_follow_the_logged_actions(model):
    masks = pd.DataFrame({"allowed_8": [True, False], "allowed_0": False, "allowed_4": [False, True]})
    environment_masks = np.arange(9) == [[8], [4]]
    for flags in masks, masks[["allowed_0", "allowed_4", "allowed_8"]].to_numpy(), environment_masks:
        assert predict_actions(model, TABLE[:2], action_masks=flags) == [8, 4]


@pytest.mark.parametrize("algorithm", [AtomsOfBehavior, RvSG])
def test_other_learners_take_raw_values(algorithm):
    data = load_dataset(TABLE, columns={"observations": NAMES[:3], "actions": "price"})
    model = reload_model(make_small_model(algorithm, None, data).learn(1))
    if algorithm is RvSG:
        model.set_goal(take_rows(data.observations, 0))
    expected, _ = model.policy.predict(take_rows(data.observations, slice(5)), deterministic=True)
    assert predict_actions(model, TABLE[:5]) == expected.tolist()


class StoreEnv(gym.Env):
    """Rewards the order 8 in store 40, and the order 0 elsewhere."""

    observation_space, action_space = spaces.Discrete(50), spaces.Discrete(9)

    def reset(self, *, seed=None, options=None):
        return 40, {}

    def step(self, action):
        return 7, float(action == 8), True, False, {}


@pytest.mark.parametrize("has_env", [False, True])
def test_model_acts_in_an_environment(has_env):
    table = pd.DataFrame({"store_id": [40, 7], "action": [8, 0]})
    data = load_dataset(
        table, columns={"observations": "store_id", "categories": ["store_id", "action"], "episode": "row"}
    )
    settings = {"learning_rate": 0.05, "policy_kwargs": {"net_arch": []}, "seed": 0}
    model = BC("MlpPolicy", StoreEnv() if has_env else None, data, **settings).learn(15)
    assert model.action_space == spaces.Discrete(9 if has_env else 2)
    model.set_env(StoreEnv())
    assert evaluate_policy(model, model.get_env(), 1)[0] == 1
    if not has_env:
        with pytest.raises(ValueError, match="Create the model with env="):
            model.to_sb3(SAC, StoreEnv())


def test_unicode_normalization_does_not_separate_categories(tmp_path):
    composed, decomposed = "caf\u00e9", "cafe\u0301"
    table = pd.DataFrame({"obs": [composed, decomposed, "tea", "tea"], "episode": 0})
    data = load_dataset(table.assign(action=table["obs"][::-1].tolist()))
    assert data.decode_observations()["obs"].tolist() == [composed, composed, "tea", "tea"]
    assert data.action_values == [[composed, "tea"]]
    other = load_dataset(table.assign(action=table["obs"]).iloc[1:])
    assert other.action_values == [[decomposed, "tea"]] and other.join(data).action_values == other.action_values
    model = make_small_model(BC, None, data).learn(1)
    expected = predict_actions(model, table.iloc[[0, 0, 2, 2]])
    assert predict_actions(model, table) == expected
    session = onnxruntime.InferenceSession(model.export(tmp_path / "policy"))
    assert session.run(["action"], {"obs": table["obs"].to_numpy(object)})[0].tolist() == expected
    # A zip may have a code for each spelling.
    assert find_codes(np.array([composed, decomposed], object), [decomposed, composed]).tolist() == [1, 0]
