"""Notices a rank that fails, leaves, stalls or dies, says so once, and ends the job.

Each rank has a `client`, each host a monitor process, and each job one `coordinator`. Reports
travel from the ranks to the coordinator and orders the other way, and neither uses MPI.
"""
