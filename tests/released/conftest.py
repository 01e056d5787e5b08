from tests.released.fixtures import RELEASES


def pytest_generate_tests(metafunc):
    """Runs each test once for every release."""
    assert RELEASES, "tests/released has lost its fixtures."
    if "release" in metafunc.fixturenames:
        metafunc.parametrize("release", RELEASES, ids=[release.name for release in RELEASES])
