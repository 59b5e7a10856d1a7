def pytest_terminal_summary(terminalreporter):
    """Print each campaign's faults, paths and times of recovery."""
    for report in *terminalreporter.getreports("passed"), *terminalreporter.getreports("failed"):
        if summary := dict(report.user_properties).get("summary"):
            terminalreporter.write_line(f"\n{summary}")
