"""Submits, watches and cancels jobs through Sluice's gRPC API. See README.md."""

import json
import os
import sys
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import grpc
from sluice.v1 import job_pb2, queue_pb2_grpc, submit_pb2, watch_pb2

MANIFEST = Path(__file__).resolve().parent.parent / "pod.yaml"
FINAL = {
    job_pb2.JOB_STATE_SUCCEEDED,
    job_pb2.JOB_STATE_FAILED,
    job_pb2.JOB_STATE_CANCELLED,
}
# gRPC repeats these calls itself. An idempotency key makes that safe for a submission.
RETRIES = {
    "name": [
        {"service": "sluice.v1.Queue", "method": method}
        for method in ("SubmitJob", "CancelJob")
    ],
    "timeout": "30s",
    "retryPolicy": {
        "maxAttempts": 5,
        "initialBackoff": "0.5s",
        "maxBackoff": "5s",
        "backoffMultiplier": 2,
        "retryableStatusCodes": ["UNAVAILABLE"],
    },
}


def connect() -> grpc.Channel:
    """Opens a TLS channel on which every call carries the Kubernetes token."""
    credentials = grpc.composite_channel_credentials(
        grpc.ssl_channel_credentials(Path(os.environ["SLUICE_CA"]).read_bytes()),
        grpc.access_token_call_credentials(os.environ["SLUICE_TOKEN"]),
    )
    options = [("grpc.service_config", json.dumps({"methodConfig": [RETRIES]}))]
    return grpc.secure_channel(os.environ["SLUICE_ADDR"], credentials, options)


def submit(
    queue: queue_pb2_grpc.QueueStub, submission: submit_pb2.Submission
) -> job_pb2.Job:
    response: submit_pb2.SubmitJobResponse = queue.SubmitJob(
        submit_pb2.SubmitJobRequest(
            submission=submission, idempotency_key=str(uuid.uuid4())
        )
    )
    print(f"{response.job.name}: submitted as {response.job.id}")
    return response.job


def events(
    queue: queue_pb2_grpc.QueueStub, job: job_pb2.Job
) -> Iterator[watch_pb2.JobEvent]:
    """Yields each of a job's transitions once, even if the connection breaks."""
    request = watch_pb2.WatchJobsRequest(job_id=job.id)
    while True:
        try:
            for response in queue.WatchJobs(request):
                yield from response.events
                request.resume_token = response.resume_token
        except grpc.RpcError as error:
            if error.code() != grpc.StatusCode.UNAVAILABLE:
                raise
        time.sleep(1)


def watch(queue: queue_pb2_grpc.QueueStub, job: job_pb2.Job) -> None:
    """Prints a job's states until it has ended."""
    for event in events(queue, job):
        state = event.transition.to_state
        print(f"{job.name}: {job_pb2.JobState.Name(state)}")
        if state in FINAL:
            return


def main(namespace: str = "default") -> None:
    with connect() as channel:
        queue = queue_pb2_grpc.QueueStub(channel)
        work = submit_pb2.Submission(namespace=namespace, manifest=MANIFEST.read_text())
        watch(queue, submit(queue, work))

        work.name = "unwanted"
        work.annotations["sluice.dev/hold"] = "true"
        held = submit(queue, work)
        queue.CancelJob(submit_pb2.CancelJobRequest(id=held.id))
        watch(queue, held)


if __name__ == "__main__":
    try:
        main(*sys.argv[1:2])
    except KeyError as error:
        sys.exit(f"{error} is not set: after `sluice up --dir D`, run `source D/env`")
    except grpc.RpcError as error:
        sys.exit(f"{error.code().name}: {error.details()}")
