# %%
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from vega_datasets import local_data

# %%
plt.style.use("ggplot")
plt.rcParams["figure.figsize"] = (4, 2.5)
plt.rcParams["figure.dpi"] = 60

# %%
# Daily weather in Seattle, from NOAA, as shipped in the vega-datasets package.
weather = local_data.seattle_weather()
weather.head(3)

# %%
weather = weather.set_index("date")

# %%
weather["range"] = weather.temp_max - weather.temp_min

# %%
monthly = weather.resample("MS").mean(numeric_only=True)

# %%
monthly.temp_max.plot(title="Monthly maximum")
plt.show()

# %%
colors = {"rain": "C1", "sun": "C4", "fog": "C3", "drizzle": "C2", "snow": "C0"}

# %%
counts = weather.weather.value_counts()
counts

# %%
fig, ax = plt.subplots()
ax.bar(counts.index, counts, color=[colors[k] for k in counts.index])
ax.set_title("Days by kind")
plt.show()


# %%
def label(ax, title, y):
    ax.set_title(title)
    ax.set_ylabel(y)


# %%
years = sorted(weather.index.year.unique())
years

# %%
fig, axes = plt.subplots(1, 2, sharey=True)
for ax, year in zip(axes, years[:2], strict=True):
    ax.hist(weather.loc[str(year)].temp_max, bins=15)
    label(ax, year, "days")
fig.tight_layout()

# %%
fig.savefig("histograms.png")

# %%
wet = weather[weather.precipitation > 0]
print(f"{len(wet) / len(weather):.0%} of days are wet")

# %%
x = weather.temp_min.to_numpy()
y = weather.temp_max.to_numpy()

# %%
slope, intercept = np.polyfit(x, y, 1)
print(round(slope, 3), round(intercept, 3))

# %%
grid = np.linspace(x.min(), x.max(), 20)

# %%
plt.scatter(x, y, s=3)
plt.plot(grid, slope * grid + intercept, "k")
plt.xlabel("minimum")
plt.show()

# %%
residuals = y - (slope * x + intercept)
residuals.std().round(2)

# %%
residuals -= residuals.mean()
first_year = residuals[:366]

# %%
plt.figure()
plt.plot(first_year)
plt.show()

# %%
rolling = weather.precipitation.rolling(30).sum()

# %%
ax = rolling.plot()
label(ax, "Rain in 30 days", "mm")

# %%
corr = weather.select_dtypes("number").corr()
corr.round(2)

# %%
fig, ax = plt.subplots()
image = ax.imshow(corr)
fig.colorbar(image)
plt.show()

# %%
summary = {"days": len(weather)}

# %%
summary["hottest"] = str(weather.temp_max.idxmax().date())

# %%
summary["wettest"] = str(weather.precipitation.idxmax().date())

# %%
seasons = weather.groupby(weather.index.quarter).precipitation.sum()
seasons.plot.barh()
plt.show()

# %%
pd.Series(summary)
