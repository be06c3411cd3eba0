"""Find which answers of a survey tell how someone votes, and which only echo their party.

The table is from the American National Election Studies of 1996, as statsmodels ships it. Many
columns tell something about the vote. Few still do once the voter's party is known.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import pandas as pd
from statsmodels.datasets import anes96

from torchitl.estimators import conditional_mutual_information_test, feature_information

QUESTIONS = {
    "PID": "party",
    "selfLR": "own views, left to right",
    "ClinLR": "Clinton's views, left to right",
    "DoleLR": "Dole's views, left to right",
    "income": "income",
    "educ": "education",
    "age": "age",
    "popul": "size of home town",
    "TVnews": "days of TV news a week",
}

survey = anes96.load_pandas().data
answers = survey[list(QUESTIONS)].rename(columns=QUESTIONS)
vote = survey["vote"].map({0: "Clinton", 1: "Dole"})

alone = feature_information(answers, vote, k=10, base=2)
tests = {
    name: conditional_mutual_information_test(column, vote, answers["party"], base=2)
    for name, column in answers.items()
}
given = pd.DataFrame(tests, index=["given the party", "p-value"]).T
scores = given.assign(alone=alone).sort_values("alone")
print(scores[::-1].round(3))

figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
scores[["given the party", "alone"]].plot.barh(ax=axes, width=0.8, legend="reverse")
stars = ["p < 0.01" if each < 0.01 else "" for each in scores["p-value"]]
axes.bar_label(axes.containers[0], stars, padding=3, fontsize=8)
axes.set(xlabel="bits about the vote", title=f"{len(survey)} voters in the US election of 1996")
Path("outputs").mkdir(exist_ok=True)
figure.savefig("outputs/survey_columns.png", dpi=100)
