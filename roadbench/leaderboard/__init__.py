"""Rankings of runs with confidence intervals, paired comparisons, and their export as tables or an HTML report."""

from roadbench.leaderboard.comparison import Comparison, compare
from roadbench.leaderboard.export import render
from roadbench.leaderboard.loading import find_records, published
from roadbench.leaderboard.ranking import Standings, leaderboard, standings

__all__ = ["Comparison", "Standings", "compare", "find_records", "leaderboard", "published", "render", "standings"]
