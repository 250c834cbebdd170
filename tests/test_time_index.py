"""Calls and streams validate a pandas time index as the command line validates a time column."""

import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import smcgpu
from smcgpu import ModelError
from smcgpu.inference.time_index import check_time_index
from tests.support import KEY, WALK, WALK_DATA

DAYS = pd.date_range("2024-03-25", periods=14, name="day")
YEARS = pd.Index(np.arange(1871, 1885))
TIME_INDEXES = {
    "years": YEARS,
    "named": pd.Index(np.arange(14), name="week"),
    "unsigned": pd.Index(np.arange(14, dtype=np.uint8), name="week"),
    "nullable": YEARS.astype("Int64"),
    "decimal_months": pd.Index(np.round(1891 + np.arange(14) / 12, 2)),
    "epoch_nanoseconds": pd.Index(1_700_000_000 * 10**9 + np.arange(14)),
    "compact_dates": DAYS.strftime("%Y%m%d").astype(int),
    "dates": DAYS,
    "daylight_saving": DAYS.tz_localize("Europe/London"),
    "date_objects": pd.Index(DAYS.date),
    "iso_text": DAYS.strftime("%Y-%m-%d"),
    "us_text": DAYS.strftime("%m/%d/%Y"),
    "year_text": YEARS.astype(str),
    "business_month_ends": pd.date_range("2024-01-01", periods=14, freq="BME"),
    "quarters": pd.period_range("1500Q1", periods=14, freq="Q"),
    "daily_periods": DAYS.to_period("D"),
    "durations": pd.to_timedelta(np.arange(14), "ms"),
    "one_unit": pd.MultiIndex.from_product([["London"], DAYS]),
}
TRADING_DAYS = pd.bdate_range("2024-12-02", "2025-01-31").drop(["2024-12-25", "2025-01-01"])
IRREGULAR = pd.DatetimeIndex(DAYS[[0, 1, 3, 4, 9, 10, 12]])
INTERVALS = np.array([1.0, 2, 1, 5, 1, 2])


def build_frame(index):
    return pd.DataFrame({"y": np.arange(len(index), dtype=float)}, index)


def create_stream():
    return smcgpu.Stream(KEY, WALK, particles=1)


@pytest.mark.parametrize("name", TIME_INDEXES)
def test_time_index_must_increase_in_even_steps(name):
    index, positions = TIME_INDEXES[name], np.arange(14)
    check_time_index(index[positions], {})
    for selection, message in [
        (np.random.default_rng(0).permutation(14), "Sort"),
        (positions[::-1], r"at row 1 .*Sort"),
        (np.insert(positions, 5, 5), r"at row 6 .*Sort"),
        (np.delete(positions, 9), r"at row 9 .*even steps"),
    ]:
        with pytest.raises(ModelError, match=message):
            check_time_index(index[selection], {})


@pytest.mark.parametrize(
    "index",
    [
        pd.Index(["c", "a", "b", "a"]),
        pd.Index(["run 2024", "run 2021", "run 2022"]),
        pd.CategoricalIndex([3, 1, 2]),
        pd.Index([4, 5, 9, 1200]),  # filtered
        pd.Index([2, 0, 3, 1]),  # sorted by a column
        pd.Index([0, 1, 0, 1]),  # concatenated
        pd.MultiIndex.from_product([["b", "a"], DAYS]),
        pd.date_range("2024-01-01", periods=30, freq="bh"),
        TRADING_DAYS,
        TRADING_DAYS.tz_localize("Asia/Tokyo"),
        (TRADING_DAYS + pd.Timedelta(hours=16)).tz_localize("America/New_York"),
    ],
)
def test_labels_and_business_calendars_are_accepted(index):
    assert check_time_index(index, {}) is None


def test_year_and_month_levels_must_be_in_order():
    index = pd.MultiIndex.from_product([[2023, 2024], range(1, 13)])
    check_time_index(index, {})
    with pytest.raises(ModelError, match=r"at row 12 .*Sort"):
        check_time_index(index[np.roll(np.arange(24), 12)], {})


def test_missing_time_is_rejected():
    with pytest.raises(ModelError, match="no time at row 2"):
        check_time_index(DAYS.insert(2, pd.NaT), {})


@pytest.mark.parametrize(
    "column",
    [
        np.r_[0, INTERVALS],
        np.r_[INTERVALS, 0] / 365,
        np.r_[0, INTERVALS].cumsum(),
        np.stack([np.ones(7), np.exp(-np.r_[0, INTERVALS])], axis=1),
    ],
)
def test_uneven_times_are_accepted_when_an_input_holds_the_intervals(column):
    unrelated = {"rain": np.array([3.0, 1, 4, 1, 5, 9, 2]), "constant": np.ones(7)}
    check_time_index(IRREGULAR, unrelated | {"dt": column})
    with pytest.raises(ModelError, match="even steps"):
        check_time_index(IRREGULAR, unrelated)
    with pytest.raises(ModelError, match="Sort"):
        check_time_index(IRREGULAR[::-1], {"dt": column})


def test_repeated_time_is_accepted_with_a_zero_interval_as_input():
    assert check_time_index(DAYS[[0, 1, 1, 2]], {"dt": np.array([0, 1, 0, 1])}) is None


@pytest.mark.parametrize(
    "call",
    [
        lambda frame: smcgpu.filter(KEY, WALK, frame),
        lambda frame: smcgpu.filter(KEY, WALK, {"y": frame["y"]}),
        lambda frame: smcgpu.filter(KEY, WALK, WALK_DATA, inputs=frame),
        lambda frame: smcgpu.smooth(KEY, WALK, frame),
        lambda frame: smcgpu.simulate(KEY, WALK, steps=3, inputs=frame),
        lambda frame: smcgpu.log_density(WALK, frame.assign(x=0.0)),
        lambda frame: create_stream().extend(frame),
    ],
)
def test_calls_reject_shuffled_years(call):
    with pytest.raises(ModelError, match="1871 after 1873 at row 1"):
        call(build_frame([1873, 1871, 1872]))


@pytest.mark.parametrize("method", ["fit", "pmmh", "particle_gibbs", "smc2"])
def test_parameter_methods_reject_shuffled_years(method):
    from smcgpu.models import nile

    frame = pd.DataFrame({"flow": [1120.0, 1160.0, 963.0]}, [1873, 1871, 1872])
    options = {"start": {"sd_level": 38.0, "sd_flow": 123.0}} if method == "fit" else {}
    with pytest.raises(ModelError, match="1871 after 1873 at row 1"):
        getattr(smcgpu, method)(KEY, nile.plain, frame, **options)


@pytest.mark.parametrize("name", TIME_INDEXES)
def test_stream_validates_times_across_blocks_and_checkpoints(name, tmp_path):
    frame, stream = build_frame(TIME_INDEXES[name]), create_stream()
    assert stream.extend(frame.iloc[:7]).to_pandas().index.equals(frame.index[:7])
    stream.save(tmp_path / "stream.ckpt")
    stream = smcgpu.Stream.load(tmp_path / "stream.ckpt", WALK)
    for block, message in [(slice(7), "Sort"), (slice(6, 9), "Sort"), (slice(9, 12), "even")]:
        with pytest.raises(ModelError, match=f"at row 0 .*{message}"):
            stream.extend(frame.iloc[block])
    stream.extend(frame.iloc[7:])
    assert stream.rows == 14


def test_stream_update_rejects_an_old_row_and_allows_a_skipped_one():
    frame, stream = build_frame(DAYS), create_stream()
    stream.extend(frame.iloc[:3])
    with pytest.raises(ModelError, match=r"2024-03-27 .* after the stream's 2024-03-27"):
        stream.update(frame.iloc[2])
    stream.update(frame.iloc[4])
    stream.update({"y": 1.0})
    with pytest.raises(ModelError, match="Sort"):
        stream.extend(frame.iloc[4:])
    stream.extend(frame.iloc[6:])
    assert stream.rows == 13


@pytest.mark.parametrize(
    "indexes",
    [
        [range(3), range(3)],
        [[997, 999], [1000, 1004, 1005], [1009]],
        [TRADING_DAYS[start : start + 3] for start in range(0, 42, 3)],
        [pd.date_range("2024-01-01", periods=30, freq="bh")[start:][:10] for start in (0, 10, 20)],
    ],
)
def test_stream_accepts_row_numbers_and_business_calendars(indexes):
    stream = create_stream()
    for index in indexes:
        stream.extend(build_frame(index))
    assert stream.rows == sum(map(len, indexes))


def test_arrays_do_not_load_pandas():
    program = (
        "import sys, smcgpu.streams.stream as module\n"
        "module.TimeHistory().append_block(None, {}).append_row({}, None)\n"
        "sys.exit('pandas' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
