"""LayerNorm, RMSNorm, InstanceNorm and GroupNorm."""

import math

import numpy as np

from workbench.backends.builtin.run import Run
from workbench.layers.families.normalization import FORMS


def _normalization(run: Run) -> None:
    form, y = FORMS[run.case.layer], run.y.layout
    groups = form.groups(run.p, y.shape)
    count, pack = (y.channels, y.pack) if groups.per_channel else (groups.length, 1)
    gamma = run.case.weights.get("gamma_data", np.ones(count, np.float32))
    span = math.lcm(groups.channels, y.pack) // y.pack
    buffers = {
        "x": run.packed(run.x, y.pack),
        "gamma_data": run.constant("gamma_data", gamma, pack),
        "beta_data": run.weight_or_zeros("beta_data", count, pack),
        "y": run.y,
    }
    run.launch(
        "normalization",
        buffers,
        work=(-(-y.blocks // span) * (y.size // groups.length),),
        channels=groups.channels,
        length=groups.length,
        span=span,
        per_channel=groups.per_channel,
        centred=form.centred,
        eps=run.p.eps,
    )


LAUNCHES = dict.fromkeys(FORMS, _normalization)
