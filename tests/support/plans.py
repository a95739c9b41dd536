"""Plans, as the command reports them."""

from support.commands import call


def plan(config, *arguments):
    return call("plan", config, *arguments, "--json").expect(0).json


def input_named(report, name):
    [found] = [item for item in report["inputs"] if item["name"].startswith(name)]
    return found


def warnings_about(report, text):
    return [warning for warning in report["warnings"] if text in warning]
