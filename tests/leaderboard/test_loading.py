from roadbench.leaderboard import published


def test_published_scores_have_sources():
    assert published()["source"].notna().all()
