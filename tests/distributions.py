"""Plugin distributions in the form that pip installs."""


def write_distribution(directory, name, code):
    """Write the module `name` and the metadata that registers it as a plugin when `directory` is on ``sys.path``."""
    (directory / f"{name}.py").write_text(code)
    (dist_info := directory / f"{name}_package-1.2.dist-info").mkdir()
    (dist_info / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}-package\nVersion: 1.2\n")
    (dist_info / "entry_points.txt").write_text(f"[roadbench]\n{name} = {name}\n")
