"""Notices a rank that fails, leaves, stalls or dies, says so once, and ends the job."""
