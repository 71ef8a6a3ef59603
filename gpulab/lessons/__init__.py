"""One module per notebook, with its views, experiments and exercises."""

import importlib
import pkgutil

from gpulab.lab.experiment import Experiment


def declared[T](kind: type[T]) -> dict[str, T]:
    """Everything of one kind that the lessons declare, by `module.variable`."""
    return {
        f"{module.name}.{variable}": value
        for module in pkgutil.iter_modules(__path__)
        for variable, value in vars(importlib.import_module(f"{__name__}.{module.name}")).items()
        if isinstance(value, kind)
    }


def experiments() -> dict[str, Experiment]:
    return {experiment.name: experiment for experiment in declared(Experiment).values()}
