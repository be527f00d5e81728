# %%
import re
from pathlib import Path

import numpy as np
import pandas as pd

# %%
pd.set_option("display.max_columns", 20)
pd.set_option("display.precision", 2)

# %%
rng = np.random.default_rng(11)
n = 3000

# %%
cities = ["Oslo", "oslo ", "Lima", "LIMA", "Kyoto", "Accra", None]
raw = pd.DataFrame(
    {
        "Order ID": rng.integers(1, 2800, n),
        "Order Date": pd.Timestamp("2025-01-01") + pd.to_timedelta(rng.integers(0, 365, n), "D"),
        "City": rng.choice(np.array(cities, dtype=object), n),
        "Unit Price": [f"${p:,.2f}" for p in rng.gamma(2, 400, n)],
        "Qty": rng.integers(-1, 9, n),
        "Customer": rng.integers(1, 200, n),
    }
)

# %%
Path("data").mkdir(exist_ok=True)
raw.to_csv("data/orders.csv", index=False)

# %%
df = pd.read_csv("data/orders.csv")
df.head()

# %%
df.shape

# %%
df.isna().sum()


# %%
def snake(name):
    return re.sub(r"\W+", "_", name.strip()).lower()


# %%
df.columns = [snake(c) for c in df.columns]
list(df.columns)

# %%
df["order_date"] = pd.to_datetime(df["order_date"])

# %%
df["unit_price"] = df["unit_price"].str.replace(r"[$,]", "", regex=True).astype(float)

# %%
df["city"] = df["city"].str.strip().str.title().fillna("Unknown")
df["city"].value_counts()

# %%
before = len(df)
df = df.drop_duplicates(subset="order_id")
print(f"dropped {before - len(df)} duplicates")

# %%
assert df["order_id"].is_unique

# %%
problems = []

# %%
bad = df[df.qty <= 0]
problems.append(("quantity", len(bad)))
df = df[df.qty > 0].copy()

# %%
q1, q3 = df.unit_price.quantile([0.25, 0.75])
limit = q3 + 1.5 * (q3 - q1)

# %%
outliers = df.query("unit_price > @limit")
problems.append(("price", len(outliers)))
len(outliers)

# %%
df.loc[df.unit_price > limit, "unit_price"] = limit

# %%
df["revenue"] = df.unit_price * df.qty
df["month"] = df.order_date.dt.to_period("M")

# %%
customers = pd.DataFrame({"customer": range(1, 200)})
customers["segment"] = rng.choice(["home", "office", "trade"], len(customers))

# %%
df = df.merge(customers, on="customer", how="left")
df["segment"] = df["segment"].astype("category")

# %%
df.describe()

# %%
by_city = df.groupby("city").revenue.agg(["sum", "mean", "count"])
by_city

# %%
monthly = df.pivot_table(index="month", columns="segment", values="revenue", aggfunc="sum")
monthly.tail(3)

# %%
top = {}
for city, part in df.groupby("city"):
    top[city] = int(part.nlargest(1, "revenue").order_id.iloc[0])
top

# %%
size = df.revenue.apply(lambda r: "large" if r > limit else "small")
size.value_counts(normalize=True)

# %%
for name, count in problems:
    print(name, count)

# %%
df.to_parquet("data/clean.parquet")
del raw, bad

# %%
check = pd.read_parquet("data/clean.parquet")
print(check.shape, round(check.revenue.sum(), 2))
