"""Event time: partition clocks, watermarks, idleness and stalls. Wall-clock times are passed in."""
