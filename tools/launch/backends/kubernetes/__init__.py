"""Runs a job as a Kubernetes Indexed Job.

`manifests` and `submit` run on the user's machine. `pod`, `head` and `backend` run in the pods.
"""
