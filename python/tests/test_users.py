"""Workers of two users of one host."""

import os

import pytest

import tensorlane as tl
from conftest import LARGE, PATIENCE, eventually

SECRET = "sixteen or more bytes"
STRANGER = """
    import json
    options, address = json.loads(sys.argv[1]), sys.argv[2]
    # What is imported late may be in a folder that the other user cannot read.
    with tl.Worker("warm") as w:
        w.send("warm", "x", np.ones(1)), w.recv("warm", "x"), w.route("warm")
    try:
        os.setgid(4242), os.setuid(4242)
    except OSError:
        sys.exit(print("cannot"))
    with tl.Worker("stranger", **options) as w:
        w.publish("own", b"theirs")
        print(w.address)
        if address:
            w.add_peer("owner", address)
        for line in sys.stdin:
            try:
                print(eval(line))
            except tl.Error as error:
                print(type(error).__name__, error)
"""


@pytest.fixture
def stranger(python):
    """Starts a worker as another user, and returns its address and a way to run an expression."""

    def stranger(options="{}", address=""):
        program = python(STRANGER, options, address)
        if (listening := program.line()) == "cannot":
            pytest.skip("it needs root, to be another user")
        return listening, lambda expression: (program.say(expression), program.line())[1]

    return stranger


@pytest.mark.parametrize("options", ["{}", '{"insecure": true}'])
@pytest.mark.parametrize("listen", ["127.0.0.1:0", "[::1]:0"])
def test_with_no_secret_another_user_is_refused_whoever_dials(stranger, options, listen):
    with tl.Worker("owner", listen=listen) as owner:
        owner.publish("model", b"private")
        address, run = stranger(options, owner.address)
        refusal = run(f"w.fetch('owner', 'model', timeout={PATIENCE})")
        assert refusal.startswith("Unauthenticated")
        assert "user" in refusal
        owner.add_peer("stranger", address)
        with pytest.raises(tl.Unauthenticated, match="user"):
            owner.send("stranger", "x", b"private").wait(PATIENCE)


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [({"insecure": True}, '{"insecure": true}'), ({"secret": SECRET}, f'{{"secret": "{SECRET}"}}')],
)
def test_another_user_who_is_let_in_gets_copies_and_never_our_pages(stranger, ours, theirs):
    with tl.Worker("owner", **ours) as owner:
        pool = tl.empty((2, LARGE), "uint8")
        memoryview(pool).cast("B")[:] = os.urandom(1) * 2 * LARGE
        owner.publish("page", pool[0])
        _, run = stranger(theirs, owner.address)
        assert run("w.route('owner').transport") == "shm"
        assert run("bytes(w.fetch('owner', 'page'))[-1]") == str(bytes(pool[0])[-1])
        mapped = "sum('tensorlane-tensor' in it for it in open('/proc/self/maps'))"
        # Only the two rings of frames, its own and ours.
        assert run(mapped) == "2"
        assert "another user" in run("w.fetch('owner', 'page', mapped=True)")
        owner.set_transports("stranger", ["tcp"])
        eventually(lambda: owner.route("stranger").transport == "tcp")
        assert "spliced" not in owner.route("stranger").detail


def test_the_same_user_is_sent_spliced_pages():
    with tl.Worker("a", transports=["tcp"]) as a, tl.Worker("b") as b:
        a.add_peer("b", b.address)
        assert "spliced" in a.route("b").detail
