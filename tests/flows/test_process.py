"""The command as a process: what it says to a pipe, and how it takes a signal."""

import signal
import subprocess
import sys
import time

COMMAND = """
import subprocess, sys, time
from ormf.flows.cli import main
from ormf.pipeline import catalog, events

def job(*paths, **options):
{work}

catalog.Entry.function = staticmethod(job)
sys.argv[1:] = ["factorize", "in.zarr", "out.zarr"]
sys.exit(main())
"""
OPENING = """
    print("busy", flush=True)
    time.sleep(100)
"""
LONG_MINIBATCH = """
    events.progress("learning", 0, 10)
    try:
        print("busy", flush=True)
        time.sleep(100)
    finally:
        print("tidied")
"""
COMPILED_CODE = """
    import hashlib
    events.progress("learning", 0, 10)
    subprocess.Popen([sys.executable, "-c", "import time; time.sleep(100)"])
    print("busy", flush=True)
    hashlib.pbkdf2_hmac("sha256", b"", b"", 10**9)  # minutes without a return to Python
"""


def start(work):
    command = [sys.executable, "-P", "-c", COMMAND.format(work=work)]
    run = subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)
    assert run.stdout.readline() == "ormf factorize: starting\n"
    return run


def stop(run):
    time.sleep(0.2)
    run.send_signal(signal.SIGTERM)
    try:
        output, errors = run.communicate(timeout=30)
    finally:
        run.kill()
    assert run.returncode == 130
    assert errors.count("ormf: stopped.") == 1
    assert "Traceback" not in errors
    return output, errors


def test_a_job_that_has_nothing_to_commit_stops_at_once():
    run = start(OPENING)
    run.stdout.readline()
    assert len(stop(run)[1].splitlines()) == 1


def test_a_minibatch_that_takes_too_long_is_interrupted():
    run = start(LONG_MINIBATCH)
    run.stdout.readline()
    assert stop(run)[0] == "tidied\n"


def test_compiled_code_is_stopped_and_no_child_is_left():
    run = start(COMPILED_CODE)
    run.stdout.readline()
    stop(run)  # which reads to the end of the output, and the child holds that open for as long as it lives


def test_a_job_outlives_the_reader_of_its_output():
    run = start("    time.sleep(0.5)\n    return events.Outcome('out', {})")
    run.stdout.close()
    assert (run.stderr.read(), run.wait()) == ("", 0)
