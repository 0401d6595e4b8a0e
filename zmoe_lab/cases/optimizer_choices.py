"""What each way of asking for Adam in a config gives."""

from dataclasses import replace
from itertools import product

import pandas as pd

from zmoe_lab.cases.case import Case, train
from zmoe_lab.ranks import Ranks


def compare_optimizers(case: Case, ranks: Ranks) -> pd.DataFrame:
    """Train once per choice. Only the kind of decay should change the loss."""
    rows = []
    for adam_w_mode, offload, torch_adam in product((True, False), (False, True), (False, True)):
        choice = {"adam_w_mode": adam_w_mode, "torch_adam": torch_adam}
        setup = replace(case.setup, offload=offload, optimizer={**case.setup.optimizer, **choice})
        run = ranks.run(train, replace(case, setup=setup), False)
        last = run.trace.steps.iloc[-1]
        rows.append(
            {
                **choice,
                "offload": offload,
                "optimizer": run.trace.info.optimizer,
                "last loss": run[0],
                "step, modelled ms": (last.end_us - last.start_us) / 1000,
            }
        )
    return pd.DataFrame(rows)
