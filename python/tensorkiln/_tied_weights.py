"""An export keeps one name of a tied weight. The others go into the model's metadata, where a refit finds them."""

from collections import defaultdict
from typing import Any


def note_tied_weights(program: Any, module: Any) -> None:
    names_by_weight = defaultdict(list)
    for name, weight in module.state_dict(keep_vars=True).items():
        names_by_weight[id(weight)].append(name)
    kept = program.model.graph.initializers
    groups = [names for names in names_by_weight.values() if len(names) > 1 and any(name in kept for name in names)]
    if groups:
        program.model.metadata_props["kiln.tied_weights"] = ";".join(map(",".join, groups))
