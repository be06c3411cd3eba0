"""A small table whose prices follow a known rule."""

from pathlib import Path

import numpy as np
import pandas as pd

BONUS = {"Paris": 400.0, "Zürich": 0.0, "NA": -400.0}


def houses(count=120, seed=0):
    random = np.random.default_rng(seed)
    area, city = random.uniform(20, 120, count).round(1), random.choice(list(BONUS), count)
    price = 1e9 + 10 * area + pd.Series(city).map(BONUS)  # beyond float32's digits
    return pd.DataFrame({"area": area, "city": city, "price": price})


def written(table, path="houses.csv", **settings):
    text = table if isinstance(table, str) else table.to_csv(**{"index": False} | settings)
    Path(path).write_text(text, settings.get("encoding", "utf-8"), newline="")
    return path
