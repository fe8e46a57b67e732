"""The tuner and its records. Nothing here is timed: where one option has to win, the other does far more work."""

import json
import os
import random
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
import treadle as td
import tune_block_sparse
from deployed import ROOT
from treadle import _compiler
from treadle._compiling.options import Options
from treadle._tuning.job import Job

import onnx
from support import assert_close, model_of, node, normal

X = normal(64, 8)


def graph():
    x, k = td.input("x", ("n", 8)), td.reduce_axis(1, name="k")
    return td.Graph([x], [td.compute(("n", 8), lambda i, j: td.sum(x[i, j + k], axis=k), name="y")])


def intrinsic(way):
    """Each adds a row to the result, more or less."""

    def update(out, row):
        spin = td.ir.alloc((), "float32")
        if way in ("slow", "hangs"):
            with td.ir.loop(5000 if way == "slow" else 2**46):
                spin[()] = td.sqrt(spin[()] + row[0, 0] * row[0, 0])
        if way == "crashes":
            td.ir.emit(td.call(td.CFunction("libc.so.6", "abort"), dtype="int32"))
        with td.ir.loop(8) as j:
            out[j] = out[j] + row[0, j] * (1.001 if way == "wrong" else 1) + td.minimum(spin[()], 0)

    row, k = td.input("row", (1, 8)), td.reduce_axis(1)
    return td.Intrinsic(way, td.compute((8,), lambda j: td.sum(row[k, j], axis=k)), update=update)


def choosing(*ways, chosen=None):
    def schedule(s):
        way = s.choose("way", ways)
        if chosen is not None:
            chosen.append(way)
        _, j, k = s.loops()
        s.reorder(k, j)
        if way == "illegal":
            s.split(k, 0)
        s.tensorize(k, intrinsic(way))

    return schedule


def tune(path, *ways, source=graph, **options):
    defaults = {"budget": 120, "inputs": {"x": X}, "schedule": choosing(*ways), "progress": False}
    return td.tune(source, path, **defaults | options)


def lines_of(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def tune_until_timed(path, run):
    """Calls `run` with growing budgets until a candidate with code of its own is timed, and gives its record."""
    for doublings in range(8):
        run(2 << doublings)
        if timed := [
            line for line in lines_of(path) if line["status"] == "timed" and line["code"] not in line["kernel"]
        ]:
            return timed[0]
    pytest.fail("no candidate was timed")


def way_with(path, *ways):
    """The option that a compile ends up with."""
    model = td.compile(graph(), schedule=choosing(*ways, chosen=(chosen := [])), tuning=path)
    assert_close(model(X), X)
    return chosen[-1]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    path = tmp_path_factory.mktemp("tuning") / "records.jsonl"
    assert tune(path, "slow", "fast") > 1
    return path.read_bytes()


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.jsonl"


def test_a_compile_takes_the_winner_and_otherwise_the_first_option(records, path):
    path.write_bytes(records)
    assert (way_with(path, "slow", "fast"), way_with(None, "slow", "fast")) == ("fast", "slow")


def test_nothing_is_kept_that_loses(path):
    assert tune(path, "fast", "slow") == 1
    assert [(line["status"], line["picks"]) for line in lines_of(path)] == [("timed", {"way": "slow"})]
    assert way_with(path, "fast", "slow") == "fast"


def test_bad_candidates_are_dropped_and_the_run_goes_on(path):
    ways = "slow", "crashes", "hangs", "wrong", "illegal", "fast"
    # On a busy machine, a short timeout may end the wrong trials.
    for timeout in (3, 10, 60):
        path.write_text("")
        tune(path, *ways, timeout=timeout, budget=1000)
        found = {line["picks"]["way"]: line for line in lines_of(path)}
        if [way for way, line in found.items() if line["status"] == "timeout"] == ["hangs"]:
            break
    assert [found[way]["status"] for way in ways[1:]] == ["crashed", "timeout", "wrong", "refused", "kept"]
    assert "Abort" in found["crashes"]["detail"]
    assert "must be positive" in found["illegal"]["detail"]
    assert way_with(path, *ways) == "fast"


@pytest.mark.parametrize("fault", ["crashes", "wrong"])
def test_only_the_guilty_kernel_of_a_trial_is_blamed(fault, path):
    def chain():
        x = y = td.input("x", X.shape)
        for name, rows in [("first", 64), ("second", 63), ("third", 62)]:
            k = td.reduce_axis(1, name="k")
            y = td.compute((rows, 8), lambda i, j, y=y, k=k: td.sum(y[i, j + k], axis=k), name=name)
            outputs.append(y)
        return td.Graph([x], outputs)

    outputs = []
    schedule = {"first": choosing("slow", fault), "second": choosing("slow", "fast"), "third": choosing("slow", "fast")}
    tune(path, source=chain(), schedule=schedule)
    verdicts = {line["name"].partition("_")[2]: line["status"] for line in lines_of(path)}
    assert verdicts == {"first": fault.replace("crashes", "crashed"), "second": "kept", "third": "kept"}


def test_made_up_inputs_differ(path):
    def difference(name, is_swapped):
        def update(out, p, q):
            with td.ir.loop(8) as j:
                out[j] = q[j] - p[j] if is_swapped else p[j] - q[j]

        p, q = td.input("p", (8,)), td.input("q", (8,))
        return td.Intrinsic(name, td.compute((8,), lambda j: p[j] - q[j]), update=update)

    a, b = td.input("a", (8,)), td.input("b", (8,))
    source = td.Graph([a, b], [td.compute((8,), lambda j: a[j] - b[j])])
    tune(
        path,
        source=source,
        inputs=None,
        schedule=lambda s: s.tensorize("j", difference("minus", s.choose("swaps", [0, 1]))),
    )
    assert [line["status"] for line in lines_of(path)] == ["wrong"]


def test_a_second_run_resumes(records, path):
    path.write_bytes(records)
    tune(path, "slow", "fast", "wrong")
    assert path.read_bytes().startswith(records)
    added = lines_of(path)[records.count(b"\n") :]
    assert [(line["picks"]["way"], line["status"]) for line in added] == [
        ("wrong", "wrong"),
        ("fast", "timed"),
        ("fast", "kept"),
    ]


def wait_until(condition):
    deadline = time.monotonic() + 120
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def processes_with(text):
    found = []
    for number in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{number}/cmdline", "rb") as file:
                found += [int(number)] * (text.encode() in file.read())
        except OSError:
            continue
    return found


def importing_environment():
    """What another process needs to import this file."""
    folders = [os.environ.get("PYTHONPATH", ""), *(str(ROOT / name) for name in ("tests/python/tuning", "examples"))]
    return {"PYTHONPATH": os.pathsep.join(folders)}


def start_python(program, **options):
    return subprocess.Popen([sys.executable, "-c", program], env=os.environ | importing_environment(), **options)


@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGINT])
def test_stopping_the_tuner_loses_no_record_and_leaves_no_worker(number, path):
    program = f"import test_tuning as t; t.tune({str(path)!r}, 'slow', 'fast', 'hangs', timeout=100)"
    # The earlier run leaves only the option that hangs.
    tune(path, "slow", "fast")
    path.write_text("".join(line for line in path.read_text().splitlines(True) if '"kept"' not in line))
    before = path.read_bytes()
    tuner = start_python(program, stderr=subprocess.DEVNULL)
    wait_until(lambda: len(processes_with(str(path))) == 2)
    tuner.send_signal(number)
    assert tuner.wait(60) == -number
    wait_until(lambda: not processes_with(str(path)))
    assert path.read_bytes() == before
    tune(path, "slow", "fast")
    assert way_with(path, "slow", "fast") == "fast"


def test_a_signal_that_comes_as_a_worker_starts_is_not_lost(path):
    """Python drops what an at-fork hook raises, so a signal's handler must not run inside one."""
    program = f"""
import os, signal, sys
import pytest, test_tuning as t

due = {{}}
for moment in ("before", "after_in_parent"):
    os.register_at_fork(**{{moment: lambda moment=moment: moment in due and signal.raise_signal(due.pop(moment))}})
signal.signal(signal.SIGTERM, lambda *_: sys.exit())
for moment in ("before", "after_in_parent"):
    for number, stop in ((signal.SIGINT, KeyboardInterrupt), (signal.SIGTERM, SystemExit)):
        due[moment] = number
        with pytest.raises(stop):
            t.tune({str(path)!r}, "slow", "fast")
# The handlers are back, and no signal comes a second time.
t.tune({str(path)!r}, "slow", "fast")
with pytest.raises(KeyboardInterrupt):
    signal.raise_signal(signal.SIGINT)
"""
    assert start_python(program).wait() == 0
    assert way_with(path, "slow", "fast") == "fast"


def test_tuning_while_another_thread_compiles_leaves_the_signal_handlers_alone(path):
    """Both the linker and the start of a worker replace the handlers for a while."""
    program = f"""
import concurrent.futures, itertools, pathlib, signal, threading
import treadle as td, test_tuning as t

def compile_until(done):
    for count in itertools.takewhile(lambda _: not done.is_set(), itertools.count()):
        x = td.input("x", (1,))
        td.compile(td.Graph([x], [td.compute((1,), lambda i: x[i] + count)]))

received, path = [], pathlib.Path({str(path)!r})
signal.signal(signal.SIGUSR1, lambda number, _: received.append(number))
for count in range(1, 6):
    path.unlink(missing_ok=True)
    with concurrent.futures.ThreadPoolExecutor() as pool:
        compiling = pool.submit(compile_until, done := threading.Event())
        try:
            t.tune(path, "slow", "fast")
        finally:
            done.set()
        compiling.result()
    signal.raise_signal(signal.SIGUSR1)
    assert len(received) == count
"""
    assert start_python(program).wait() == 0


FORMS = {
    "bom and crlf": lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\r\n"),
    "utf-16": lambda text: text.decode().encode("utf-16"),
    "no last newline": lambda text: text.rstrip(),
    "blank lines": lambda text: b"\n" + text.replace(b"\n", b"\n \n"),
    "joined, with boms": lambda text: (b"\xef\xbb\xbf" + text) * 2,
    "joined after a torn line": lambda text: text[:70] + b"".join(reversed(text.splitlines(True))),
    "written by another program": lambda text: "\n".join(
        json.dumps(json.loads(x), sort_keys=True) for x in text.splitlines()
    ).encode(),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("form", FORMS)
def test_records_as_users_save_them(form, records, path):
    path.write_bytes(FORMS[form](records))
    assert way_with(path, "slow", "fast") == "fast"
    tune(path, "slow", "fast")
    assert way_with(path, "slow", "fast") == "fast"


@pytest.mark.parametrize(
    ("tail", "message"),
    [
        (b'{"format":"treadle-tuning","version":1,"pi', "is damaged, and is skipped"),
        (b'{"format":"treadle-tuning","version":1,"picks":7}\n', "is damaged"),
        (b'{"format":"treadle-tuning","picks":' + b"[" * 100000, "is damaged"),
        (b'{"format":"treadle-tuning","version":2}\n', "is not of version 1 of the format"),
    ],
    ids=["torn", "mistyped", "nested", "newer"],
)
def test_a_line_that_cannot_be_read_costs_only_itself(tail, message, records, path):
    path.write_bytes(records + tail)
    with pytest.warns(UserWarning, match=f"records.jsonl: line {len(records.splitlines()) + 1} {message}"):
        assert way_with(path, "slow", "fast") == "fast"
    with pytest.warns(UserWarning, match=message):
        tune(path, "slow", "fast")
    assert json.loads(path.read_text().splitlines()[-1])["status"] == "kept"


def test_the_latest_verdict_wins_in_any_order(records, path):
    kept = json.loads(records.splitlines()[-1])
    revoked = kept | {"picks": {}, "time": kept["time"] + 1}
    for lines in ([kept, revoked], [revoked, kept]):
        path.write_text("\n".join(map(json.dumps, lines)))
        assert way_with(path, "slow", "fast") == "slow"


@pytest.mark.parametrize(
    "ways", [("slow", "wrong"), ("plain", "fast")], ids=["its option is gone", "the default differs"]
)
def test_a_stale_record_is_skipped_with_a_note(ways, records, path):
    path.write_bytes(records)
    with pytest.warns(UserWarning, match=r'the tuning record of kernel "k0_y" is stale'):
        assert way_with(path, *ways) == ways[0]


def test_records_of_another_cpu_serve_only_a_named_target(records, path):
    path.write_bytes(records.replace(_compiler.this_cpu().encode(), b"abacus"))
    with pytest.warns(UserWarning, match='its records are for the CPU "abacus", but this is'):
        assert way_with(path, "slow", "fast") == "slow"
    name = _compiler.this_cpu().rpartition("/")[2]
    path.unlink()
    tune(path, "slow", "fast", target=name)
    path.write_bytes(path.read_bytes().replace(_compiler.this_cpu().encode(), b"abacus"))
    td.compile(graph(), target=name, schedule=choosing("slow", "fast", chosen=(chosen := [])), tuning=path)
    assert chosen[-1] == "fast"


def test_records_of_version_1_open_whole():
    text = (ROOT / "tests/formats/records-1.jsonl").read_text()
    lines, opened = (
        [json.loads(line) for line in each.splitlines()] for each in (text, _compiler.reread_records(text))
    )
    assert len(lines) > 3
    assert [own | line | {"version": own["version"]} for own, line in zip(opened, lines, strict=True)] == opened


def test_misuse(path, tmp_path):
    (other := tmp_path / "notes.txt").write_text("buy yarn")
    x = td.input("x", (4,))
    calling = td.Graph([x], [td.compute((4,), lambda i: td.call(print, x[i], dtype="float32"))])
    for attempt, message in [
        (lambda: tune(other, "slow", "fast"), "notes.txt: this is not a file of tuning records"),
        (lambda: td.compile(graph(), tuning=other), "notes.txt: this is not a file of tuning records"),
        (lambda: td.compile(graph(), tuning=path), "records.jsonl: .*No such file"),
        (lambda: tune(tmp_path / "no/such.jsonl", "slow", "fast"), "such.jsonl: cannot write"),
        (lambda: tune(path, "slow", budget="soon"), 'a time such as 90s, 5m or 1h, not "soon"'),
        (lambda: tune(path, "slow", budget=-1), "a time such as"),
        (lambda: tune(path, "slow", timeout=0), "timeout must be a positive number"),
        (lambda: tune(path, "slow", inputs=None), 'needs the size of dimension "n"; give a sample input, or pin it'),
        (lambda: tune(path, "slow", inputs={"z": X}), 'the model has no input "z"'),
        (lambda: td.tune(calling, path), 'calls the Python function "print", so it cannot be tuned'),
        (lambda: td.lower(graph(), schedule=lambda s: s.choose("a", [])), "at least one"),
        (lambda: td.lower(graph(), schedule=lambda s: s.choose("a", [print])), "a number, a string or a tuple"),
        (lambda: td.lower(graph(), schedule=lambda s: [s.choose("a", [n]) for n in (1, 2)]), "already has other"),
    ]:
        with pytest.raises(td.Error, match=message):
            attempt()
    assert other.read_text() == "buy yarn"
    with pytest.warns(UserWarning, match="no kernel with choices to tune"):
        assert td.tune(td.Graph([x], [x + 1]), path, progress=False) == 1


def network():
    """It has a kernel of each generator that has knobs."""
    x, tokens = td.input("x", (1, 32, 13, "w")), td.input("tokens", (2, "n", 48))
    image = td.nn.relu(td.nn.conv(x, normal(40, 32, 3, 3), normal(40), padding=1))
    image = td.nn.conv(td.nn.conv(image, normal(40, 1, 3, 3), groups=40, padding=1), normal(70, 40, 1, 1))
    mixed = td.nn.softmax(tokens @ tokens.transpose(0, 2, 1) * 0.1, axis=-1) @ tokens
    pruned = normal(48, 300) * (normal(300, 48).T > 1.5)
    return td.Graph([x, tokens], [image, mixed @ pruned, mixed[0, :1] @ normal(48, 100)])


@pytest.mark.parametrize("width", [5, 23])
def test_every_option_of_every_generator_is_right(width, path):
    """The tuner would hide a wrong one."""
    inputs = {"x": normal(1, 32, 13, width), "tokens": normal(2, 3 * width, 48)}
    pins = {"w": width, "n": 3 * width} if width > 5 else {}
    bench = Job(network, Options(dims=pins), inputs).bench()
    knobs, rng = bench.knobs, random.Random(width)
    assert {"tile", "winograd", "neighbours", "query_block", "skips_zeros"} <= {
        n for own in knobs.values() for n in own
    }
    for turn in range(10):
        trial = [
            {"format": "treadle-tuning", "version": 1, "ratio": 0, "time": 0, "kernel": kernel, "picks": {}}
            for kernel in knobs
        ]
        for candidate in trial:
            for name, options in knobs[candidate["kernel"]].items():
                candidate["picks"][name] = (
                    options[(turn + len(name)) % len(options)] if turn < 6 else rng.choice(options)
                )
        results = [json.loads(line) for line in bench.run("\n".join(map(json.dumps, trial))).splitlines()]
        assert [line for line in results if line["status"] != "timed"] == []
        for line in results[:-1]:
            knobs[line["kernel"]] |= {knob["name"]: knob["options"] for knob in line.get("knobs", [])}


def test_the_command(path, tmp_path):
    def treadle(*arguments):
        done = subprocess.run([sys.executable, "-m", "treadle", *map(str, arguments)], capture_output=True, text=True)
        return done.returncode, done.stdout + done.stderr

    weight, model = normal(8, 40), tmp_path / "model.onnx"
    onnx.save(model_of([node("MatMul", "x w")], {"x": ("n", 8)}, constants={"w": weight}), model)
    np.save(tmp_path / "x.npy", X)

    def run(seconds):
        code, output = treadle("tune", model, "--budget", f"{seconds}s", "-o", path, "--input", tmp_path / "x.npy")
        assert (code, output.count("for 1 kernels, 0 dropped") > 0) == (0, True), output

    # Any timed candidate is right, so it can stand in for a winner.
    line = tune_until_timed(path, run)
    path.write_text(json.dumps(line | {"status": "kept"}))
    shown = [treadle("show", model, "--stage", "loops", *flags) for flags in ([], ["--tuning", path])]
    assert shown[0] != shown[1]
    assert treadle("compile", model, "--tuning", path, "-o", tmp_path / "tuned.tdl")[0] == 0
    assert_close(td.load(tmp_path / "tuned.tdl")(X), X @ weight)
    assert treadle("tune", model, "--budget", "5 years")[0] == 2
    assert treadle("tune", model, "-o", model, "--dim", "n=4")[1].endswith("this is not a file of tuning records\n")
    assert "takes no tuning records" in treadle("bench", tmp_path / "tuned.tdl", "--tuning", path)[1]


def test_the_cache_tells_tunings_apart(path, tmp_path, monkeypatch):
    monkeypatch.setenv("TREADLE_CACHE_MB", "100")
    monkeypatch.setenv("TREADLE_CACHE_DIR", str(tmp_path / "cache"))
    source = model_of([node("MatMul", "x w")], {"x": X}, constants={"w": normal(8, 40)})
    line = tune_until_timed(path, lambda seconds: td.tune(source, path, budget=seconds, progress=False))
    path.write_text(json.dumps(line | {"status": "kept"}))
    assert len({td.compile(source, tuning=tuning)._image.to_bytes() for tuning in (None, path, None, path)}) == 2


def test_the_block_sparse_example(path, capsys):
    tune_until_timed(path, lambda seconds: tune_block_sparse.main(path, f"{seconds}s"))
    assert float(capsys.readouterr().out.split()[-1]) < 1e-4
    assert {line["status"] for line in lines_of(path)} <= {"timed", "kept"}
