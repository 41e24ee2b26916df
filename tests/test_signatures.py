import importlib
import inspect
import pkgutil

import modalign


def test_every_signature_can_be_inspected():
    names = [found.name for found in pkgutil.walk_packages(modalign.__path__, "modalign.")]
    modules = [importlib.import_module(name) for name in names if not name.endswith("__main__")]
    classes = [each for module in modules for each in vars(module).values() if inspect.isclass(each)]
    members = (each for owner in modules + classes for each in list(vars(owner).values()))
    functions = {each for each in members if inspect.isfunction(each) and each.__module__ in names}
    signatures = {function: inspect.signature(function) for function in functions}
    assert list(signatures[modalign.datasets.load_audio].parameters) == ["source", "sample_rate"]
