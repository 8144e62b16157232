"""What a job says of itself at its end."""

from __future__ import annotations

from dataclasses import dataclass


@dataclass(frozen=True)
class Summary:
    """The counts cover the whole output, earlier runs included."""

    out: str
    rows: int
    bad_rows: int
    truncated_rows: int
    resumed_rows: int
    """Those that an earlier run had committed."""
    seconds: float
    first_errors: tuple[tuple[int, str], ...]
    """A few of this run's bad rows, counted from 0, with their reasons."""

    def __str__(self) -> str:
        counts = [f"{self.rows - self.bad_rows:,} good", f"{self.bad_rows:,} bad"]
        if self.truncated_rows:
            counts.append(f"{self.truncated_rows:,} truncated")
        new = self.rows - self.resumed_rows
        work = f"{new:,} in {self.seconds:.1f} s, {new / self.seconds:,.1f} a second"
        if self.resumed_rows:
            work = f"{self.resumed_rows:,} were done before" + (f", and {work}" if new else "")
        lines = [f"{self.rows:,} rows in {self.out}: {', '.join(counts)} ({work})"]
        lines += [f"  row {row:,}: {error}" for row, error in self.first_errors]
        if self.bad_rows > len(self.first_errors):
            lines.append("  The column `error` has the reason for every bad row.")
        return "\n".join(lines)
