# %%
import warnings

import numpy as np
import pandas as pd
from sklearn.compose import ColumnTransformer
from sklearn.datasets import load_wine
from sklearn.ensemble import RandomForestClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import accuracy_score, classification_report, confusion_matrix
from sklearn.model_selection import GridSearchCV, cross_val_score, train_test_split
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.tree import DecisionTreeClassifier

# %%
warnings.filterwarnings("ignore")
np.random.seed(42)

# %%
wine = load_wine(as_frame=True)
X, y = wine.data, wine.target

# %%
X.shape, y.value_counts().to_dict()

# %%
X["noise"] = np.random.normal(size=len(X))

# %%
features = list(X.columns)
features[:4]

# %%
X_train, X_test, y_train, y_test = train_test_split(X, y, test_size=0.3, stratify=y)

# %%
scaler = StandardScaler()

# %%
X_train_s = scaler.fit_transform(X_train)
X_test_s = scaler.transform(X_test)

# %%
X_train_s.mean(axis=0).round(2)[:3]

# %%
results = {}


# %%
def evaluate(name, model, X=None):
    pred = model.predict(X_test_s if X is None else X)
    results[name] = accuracy_score(y_test, pred)
    print(f"{name}: {results[name]:.3f}")
    return pred


# %%
logit = LogisticRegression(max_iter=500)

# %%
logit.fit(X_train_s, y_train)

# %%
pred = evaluate("logit", logit)

# %%
confusion_matrix(y_test, pred)

# %%
knn = KNeighborsClassifier(5).fit(X_train_s, y_train)

# %%
pred = evaluate("knn", knn)

# %%
tree = DecisionTreeClassifier(max_depth=3)
tree.fit(X_train, y_train)

# %%
pred = evaluate("tree", tree, X_test)

# %%
forest = RandomForestClassifier(n_estimators=20)
forest.fit(X_train, y_train)

# %%
pred = evaluate("forest", forest, X_test)
print(classification_report(y_test, pred))

# %%
importances = pd.Series(forest.feature_importances_, index=features).sort_values(ascending=False)
importances.head()

# %%
keep = importances.index[:5].tolist()
prepare = ColumnTransformer([("scale", StandardScaler(), keep)])

# %%
pipe = Pipeline([("prepare", prepare), ("model", LogisticRegression())])

# %%
grid = {"model__C": [0.1, 1, 10]}
search = GridSearchCV(pipe, grid, cv=3)
search.fit(X_train, y_train)
search.best_params_

# %%
best = search.best_estimator_
pred = evaluate("tuned", best, X_test)

# %%
scores = {}
for k in (1, 3, 7):
    model = make_pipeline(StandardScaler(), KNeighborsClassifier(k))
    scores[k] = cross_val_score(model, X, y, cv=3).mean()
scores


# %%
class Majority:
    def fit(self, X, y):
        self.label_ = y.mode()[0]
        return self

    def predict(self, X):
        return np.full(len(X), self.label_)


# %%
baseline = Majority().fit(X_train, y_train)
pred = evaluate("baseline", baseline)

# %%
table = pd.Series(results, name="accuracy").sort_values(ascending=False).to_frame()
table

# %%
sample = X_test.sample(3)
best.predict(sample)
