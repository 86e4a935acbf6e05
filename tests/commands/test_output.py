import os
import subprocess

from tests.support.stack import COMMAND


def test_a_letter_that_the_output_cannot_encode_is_escaped():
    env = os.environ | {"PYTHONIOENCODING": "ascii"}
    assert b"Zo\\xeb" in subprocess.check_output([*COMMAND, "init", "Zoë"], env=env)


def test_a_reader_that_has_left_causes_no_traceback():
    reading, writing = os.pipe()
    os.close(reading)
    with os.fdopen(writing, "wb") as pipe:
        ended = subprocess.run([*COMMAND, "init"], stdout=pipe, stderr=subprocess.PIPE)
    assert ended.stderr == b""
