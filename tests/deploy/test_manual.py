"""The manual's Helm commands and values."""

import subprocess

import pytest

from support.manual import blocks, commands_of
from support.servers import ROOT


def rendered(*arguments, values=""):
    command = ["helm", "template", *(each.replace("$REGISTRY", "example") for each in arguments)]
    done = subprocess.run(
        [*command, "--values", "-"], input=values, cwd=ROOT, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_install_and_then_the_upgrade():
    (install,), (upgrade,) = commands_of("helm install"), commands_of("helm upgrade")
    assert "name: kvstore-router" not in rendered(*install)
    assert upgrade[:3] == [*install[:2], "--reset-then-reuse-values"]
    assert "name: kvstore-router" in rendered(*install, *upgrade[3:])


@pytest.mark.parametrize("values", blocks("docs/kubernetes.md", "yaml"))
def test_each_example_of_values_changes_the_release(values):
    (install,) = commands_of("helm install")
    assert rendered(*install, values=values) != rendered(*install)
