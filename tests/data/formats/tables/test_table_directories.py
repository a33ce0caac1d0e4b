"""A directory of tables is one log, and no file, column or step of it is skipped silently."""

import json

import numpy as np
import pandas as pd
import pytest
from gymnasium import spaces
from helpers import make_log, make_small_model
from robot_files import write_lerobot

from sb3_rvs import BC, load_dataset
from sb3_rvs.data.episode_ends import resolve_fixed_length_ends

ROWS = np.arange(12)
TABLE = pd.DataFrame({"episode": ROWS // 4, "step": ROWS % 4, "obs_0": ROWS % 4 * 1.0, "action": 0.5, "reward": 1.0})


@pytest.fixture
def load_files(tmp_path):
    def load_files(files, **options):
        for name, table in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            table.to_csv(tmp_path / name, index=False)
        return load_dataset(tmp_path, **options)

    return load_files


@pytest.mark.parametrize("dropped_columns", [[], ["step"], ["episode"]])
def test_episodes_continue_across_files_and_ids_may_be_reused(load_files, dropped_columns):
    table = TABLE.drop(columns=dropped_columns)
    dataset = load_files({"a/0.csv": table[:6], "a/1.csv": table[6:7], "a/2.txt": table[7:], "b/0.csv": table})
    assert dataset.episode_lengths.tolist() == [4] * 6 and not dataset.episode_partial.any()


@pytest.mark.parametrize("options", [{}, {"columns": {"time": "step"}}])
def test_one_file_per_time_step(load_files, options):
    dataset = load_files({f"day{step}.csv": rows for step, rows in TABLE.groupby("step")}, **options)
    assert [episode.observations[:-1, 0].tolist() for episode in dataset] == [[0, 1, 2, 3]] * 3


@pytest.mark.parametrize("options", [{}, {"columns": {"time": "step"}}])
def test_ids_may_be_reused_under_one_step_counter(load_files, options):
    first, second = TABLE.assign(step=ROWS), TABLE.assign(step=ROWS + 12)
    dataset = load_files({"a.csv": first, "b.csv": second[:6], "c.csv": second[6:]}, **options)
    assert dataset.episode_lengths.tolist() == [4] * 6 and not dataset.episode_partial.any()
    dataset = load_files({"c.csv": second[7:]}, **options)
    assert dataset.episode_partial.tolist() == [0, 0, 0, 0, 1, 1, 0]


def test_interleaved_ids_stay_global_under_one_step_counter(load_files):
    table = TABLE.assign(step=ROWS, episode=ROWS % 2)
    dataset = load_files({"a.csv": table[:6], "b.csv": table[6:]}, columns={"time": "step"})
    assert dataset.episode_lengths.tolist() == [6, 6]


@pytest.mark.parametrize("times", [[0, 1, 2, 0, 1], [0.002, 0.1, 0.2, 0.001, 0.1], ["2024-01-01", "2024-01-02"] * 2])
def test_restarting_time_ends_episodes_without_ids_or_flags(times):
    dataset = load_dataset(pd.DataFrame({"time": times, "obs": 1.0, "action": 0.5}))
    assert dataset.episode_lengths.tolist() == [len(times) - 2, 2] and not dataset.episode_partial[0]


def test_time_may_decrease_where_next_observations_end_an_episode():
    observations = np.array([0.0, 1, 2, 3, 10, 11, 12])
    table = pd.DataFrame(
        {"time": [0, 1, 2, 3, 2, 3, 4], "obs": observations, "obs_next": observations + 1, "action": 1}
    )
    for options in {}, {"columns": {"time": "time"}}:
        assert load_dataset(table, **options).episode_lengths.tolist() == [4, 3]
    with pytest.raises(ValueError, match="time decreases"):
        load_dataset(table.iloc[[0, 2, 1, 3]])


def test_files_with_one_constant_id_are_separate_episodes(load_files):
    assert len(load_files({"a.csv": TABLE[:4], "b.csv": TABLE[:4]})) == 2
    assert len(load_files({name: TABLE[:4].drop(columns="step") for name in ("a.csv", "b.csv")})) == 2


def test_unfinished_episode_is_not_joined_to_next_run(load_files):
    run = pd.DataFrame({"obs": [0.0, 1, 0, 1, 2, 3], "action": 0.5, "done": [0, 1, 0, 0, 0, 0]})
    dataset = load_files({"monday.csv": run, "tuesday.csv": run})
    assert dataset.episode_lengths.tolist() == [2, 4, 2, 4] and dataset.episode_partial[1]


def test_parquet_partitions_are_columns(tmp_path):
    for index, rows in enumerate((TABLE[6:], TABLE[:6])):
        rows.to_parquet(tmp_path, partition_cols=["episode"], index=False, basename_template=f"{index}-{{i}}.parquet")
    assert load_dataset(tmp_path, columns={"time": "step", "episode": "episode"}).episode_lengths.tolist() == [4] * 3


@pytest.mark.parametrize("name", ["b.csv.7z", "b.csv.1", "b.zip", "b.jsonl"])
def test_unsupported_file_raises(load_files, tmp_path, name):
    for auxiliary in ("README", "notes.txt", "_SUCCESS", "config.json", "~$a.csv"):
        (tmp_path / auxiliary).write_text("Tuesday")
    assert len(load_files({"a.csv": TABLE})) == 3
    (tmp_path / name).touch()
    with pytest.raises(ValueError, match=f"{name}, which may contain part of the log"):
        load_dataset(tmp_path)


def test_column_missing_from_first_file_raises(load_files):
    files = {"a.csv": TABLE, "b.csv": TABLE.assign(obs_1=7.0)}
    with pytest.raises(ValueError, match=r"b\.csv: Of this file and a\.csv, only one has the column 'obs_1'"):
        load_files(files)
    assert len(load_files(files, columns={"observations": "obs_0"})) == 6


def test_error_names_file_and_row(load_files):
    with pytest.raises(ValueError, match=r"Row 3 of b\.csv, column 'step': time decreases"):
        load_files({"a.csv": TABLE[:5], "b.csv": TABLE.iloc[[6, 5]]})


def test_only_next_values_of_other_columns_are_excluded():
    table = TABLE.drop(columns="obs_0").assign(obs_x=1.0, obs_next_stop=1.0, obs_prob_rain=0.5, obs_next_x=2.0)
    for options in ({}, {"observation_keys": "obs_*"}):
        columns = load_dataset(table, **options).metadata["observation_columns"]
        assert list(columns) == ["obs_x", "obs_next_stop", "obs_prob_rain"]
    with pytest.raises(ValueError, match="'next_level' may contain a value of the next step"):
        load_dataset(TABLE.assign(next_level=1.0), observation_keys="*")
    with pytest.raises(ValueError, match="may or may not all be observations"):
        load_dataset(TABLE.assign(state_speed=1.0))


@pytest.mark.parametrize(
    ("column", "values"),
    [
        ("step", np.arange(21)),
        ("step", np.arange(21) * 8),
        ("time", np.arange(21) / 10),
        ("time", pd.date_range("2024-01-01 12:00", periods=21, freq="h")),
        ("time", pd.date_range("2024-01-01 12:00", periods=21, freq="h").strftime("%m/%d/%Y %H:%M")),
    ],
)
def test_missing_step_ends_episode(column, values):
    table = pd.DataFrame({"episode": 0, column: values, "obs": 1.0, "action": 0.5}).drop(15)
    dataset = load_dataset(table, episode_end="terminated")
    assert dataset.episode_lengths.tolist() == [15, 5] and dataset.episode_terminated.tolist() == [False, True]
    assert dataset.episode_partial[0]


def test_irregular_times_have_no_gaps():
    for times in (pd.bdate_range("2024-01-01", periods=30), np.random.default_rng(0).exponential(size=30).cumsum()):
        assert len(load_dataset(pd.DataFrame({"episode": 0, "time": times, "obs": 1.0, "action": 0.5}))) == 1


@pytest.mark.parametrize(
    "rows",
    [
        '"1,5",1.125,0\n2,1.500,1\n',
        '"1,5",1.125,0\n"2,5",1.500,1\n',
        '0.5,"1,125",0\n2,"1,500",1\n',
    ],
)
def test_single_cell_does_not_determine_decimal_mark(tmp_path, rows):
    (tmp_path / "log.csv").write_text("obs,action,done\n" + rows)
    with pytest.raises(ValueError, match="decimal="):
        load_dataset(tmp_path / "log.csv")


def test_rllib_columns():
    log = make_log((3, 4))
    columns = {
        "obs": log["observations"],
        "new_obs": log["next_observations"],
        "action_dist_inputs": log["observations"],
    }
    table = pd.DataFrame({name: list(values) for name, values in columns.items()})
    dataset = load_dataset(table.assign(actions=1, action_prob=0.5, dones=False, eps_id=[901] * 3 + [17] * 4))
    assert dataset.episode_lengths.tolist() == [3, 4] and dataset[1].observations[-1].tolist() == [1, 4]


def test_rllib_shards(real_data):
    dataset = resolve_fixed_length_ends(load_dataset(real_data / "rllib"))
    assert not dataset.episode_end_unknown.any() and dataset.propensities[0] == pytest.approx(0.617201)
    assert (len(dataset), dataset.n_transitions, dataset.episode_returns.mean()) == (21, 4137, 197)
    assert dataset.episode_lengths[dataset.episode_terminated].tolist() == [137]


@pytest.mark.parametrize("as_table", [False, True])
def test_tables_and_arrays_infer_the_same_action_space(as_table):
    def infer_space(actions, **options):
        log = {"observations": np.zeros(len(actions)), "actions": np.array(actions), "timeouts": np.zeros(len(actions))}
        return load_dataset(pd.DataFrame(log) if as_table else log, **options).action_space

    assert infer_space([1500, 1505, 1510]) == spaces.Discrete(11, start=1500)
    assert infer_space(range(25)) == spaces.Discrete(25) == infer_space(np.arange(25.0), discrete=True)
    assert infer_space(range(25), discrete=False) == spaces.Box(0, 24, (1,), np.float64)
    assert infer_space(range(999), discrete=True) == spaces.Discrete(999)
    assert infer_space(range(999), action_space=spaces.Discrete(1000)) == spaces.Discrete(1000)
    with pytest.raises(ValueError, match=r"discrete=True.*discrete=False"):
        infer_space(range(999))


def test_observation_space_declares_state_ids():
    dataset = load_dataset(TABLE, observation_space=spaces.Discrete(700))
    assert make_small_model(BC, None, dataset).observation_space == spaces.Discrete(700) and dataset.spaces_inferred


def test_env_is_stored_as_the_spec(tmp_path):
    load_dataset(make_log(observations=np.zeros((12, 3)), next_observations=None), "Pendulum-v1").save(
        tmp_path / "saved"
    )
    assert load_dataset(tmp_path / "saved").env_id == "Pendulum-v1"


def test_reordering_columns_drops_their_names():
    dataset = load_dataset(TABLE.assign(obs_1=9.0))
    assert "observation_columns" in dataset.map(lambda e: e.replace(observations=2 * e.observations)).metadata
    assert "observation_columns" not in dataset.map(lambda e: e.replace(observations=e.observations[:, ::-1])).metadata


def test_lerobot_reports_omitted_cameras_frames_and_tasks(tmp_path):
    path = write_lerobot(tmp_path / "one", [5, 3, 4])
    with pytest.warns(UserWarning, match=r"cameras \['observation.image'\] are not read"):
        dataset = load_dataset(path)
    with pytest.raises(ValueError, match=r"observation\.image"):
        BC("CnnPolicy", None, dataset)
    (path / "meta/episodes.jsonl").write_text(json.dumps({"episode_index": 2, "length": 6}))
    with pytest.warns(UserWarning, match="lack frames, first episode 2"):
        dataset = load_dataset(path, observation_keys="observation.state")
    assert dataset.episode_partial.tolist() == [0, 0, 1] and not dataset.episode_terminated[2]
    path = write_lerobot(
        tmp_path / "two", [5, 3], edit=lambda rows: [r | {"task_index": r["episode_index"]} for r in rows]
    )
    assert load_dataset(path)[1].observations["task_index"][0] == 1


def test_time_column_determines_decimal_mark_of_integer_table(tmp_path):
    (path := tmp_path / "log.csv").write_text("episode;step;obs;action\n0;999;1;1\n0;1.000;2;0\n0;1.001;3;1\n")
    with pytest.raises(ValueError, match="decimal="):
        load_dataset(path, columns={"time": "step"})
    assert load_dataset(path, columns={"time": "step"}, decimal=",").observations[:-1, 0].tolist() == [1, 2, 3]
    path.write_text("episode;time;obs;action\n0;0,1;2;1\n0;0,2;3;0\n0;0,0;1;1\n")
    assert load_dataset(path, columns={"time": "time"}).observations[:-1, 0].tolist() == [1, 2, 3]


def test_ambiguous_points_raise_if_another_file_has_decimal_commas(tmp_path):
    (tmp_path / "a.tsv").write_text("obs\taction\tdone\n1.200\t1\t0\n900\t1\t1\n")
    (tmp_path / "b.tsv").write_text("obs\taction\tdone\n1.200,5\t0,5\t0\n1.300,5\t0,5\t1\n")
    with pytest.raises(ValueError, match=r"a\.tsv.*decimal="):
        load_dataset(tmp_path)
    assert load_dataset(tmp_path, decimal=",").observations[0, 0] == 1200


def test_ids_exported_as_floats_equal_integer_ids(load_files):
    dataset = load_files({"a.csv": TABLE[:6], "b.csv": TABLE[6:].astype({"episode": float})})
    assert dataset.episode_lengths.tolist() == [4] * 3


def test_counter_that_resumes_mid_episode_in_next_file_is_gap(load_files):
    table = TABLE.drop(columns="episode").assign(done=TABLE["step"] == 3)
    dataset = load_files({"0.csv": table[:7], "2.csv": table[9:]})
    assert dataset.episode_lengths.tolist() == [4, 3, 3] and dataset.episode_partial.tolist() == [False, True, True]


@pytest.mark.parametrize(
    ("start", "frequency", "time_format"),
    [
        ("09:59:45", "s", "%H%M%S"),
        ("09:45:00", "min", "%H%M"),
        ("09:59:45", "s", "%Y%m%d%H%M%S"),
        ("23:45:00", "min", "%Y%m%d%H%M"),
        ("09:00:00", "h", "%Y%m%d%H"),
    ],
)
def test_integer_clock_times_have_no_gap_where_digits_carry(start, frequency, time_format):
    times = pd.date_range(f"2024-01-31 {start}", periods=30, freq=frequency).strftime(time_format).astype(int)
    table = pd.DataFrame({"episode": 0, "time": times, "obs": 1.0, "action": 0.5})
    assert load_dataset(table).episode_lengths.tolist() == [30]
    assert load_dataset(table.drop(20)).episode_lengths.tolist() == [20, 9]


def test_milliseconds_that_resemble_clock_times_keep_their_gaps():
    table = pd.DataFrame({"episode": 0, "time": 50 * np.arange(30), "obs": 1.0, "action": 0.5})
    assert load_dataset(table.drop(20)).episode_lengths.tolist() == [20, 9]


def test_yyyymmdd_dates_have_no_gap_at_month_end():
    dates = pd.date_range("2024-01-20", periods=30).strftime("%Y%m%d").astype(int)
    table = pd.DataFrame({"episode": 0, "date": dates, "obs": 1.0, "action": 0.5})
    assert load_dataset(table).episode_lengths.tolist() == [30]
    assert load_dataset(table.drop(20)).episode_lengths.tolist() == [20, 9]
