"""Derives a job's cluster, for both `reknit run` and `reknit check`."""

import os

from reknit.cluster.nodes import NodeList, make_node_list, node_list_for
from reknit.cluster.tf_config import parse_tf_config
from reknit.config.job import Job
from reknit.net.tasks import Cluster


def cluster_of(job: Job) -> Cluster | None:
    text = job.env.get("TF_CONFIG", os.environ.get("TF_CONFIG", ""))
    return parse_tf_config(text) if text.strip() else None


def node_list_of(job: Job) -> NodeList:
    """Return the job's hosts, from `--hosts` or else from `TF_CONFIG`."""
    if job.hosts or not (cluster := cluster_of(job)):
        return make_node_list(job.hosts, job.host_index)
    return node_list_for(cluster)
