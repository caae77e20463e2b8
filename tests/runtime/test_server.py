import base64
import http.client
import io
import itertools
import json
import threading

import numpy as np
import pytest
from PIL import Image

from flyvla.geometry import to_world
from flyvla.runtime import open_bundle
from flyvla.runtime.server import MAX_BODY_BYTES, PolicyServer, ServerSession

FRAME = np.random.default_rng(0).integers(256, size=(224, 224, 3), dtype=np.uint8)


def encode_image(image, image_format="PNG"):
    file = io.BytesIO()
    image.save(file, image_format)
    return base64.b64encode(file.getvalue()).decode()


# UAV-Flow's evaluator sends BGR.
REQUEST = {
    "image": encode_image(Image.fromarray(FRAME[..., ::-1])),
    "proprio": [0, 0, 0, 0],
    "instr": "Fly to the red tower.",
}


@pytest.fixture(scope="module")
def post(bundle):
    with PolicyServer("127.0.0.1", 0, ServerSession(open_bundle(bundle))) as server:
        threading.Thread(target=server.serve_forever).start()

        def send_request(path, body=None, **headers):
            connection = http.client.HTTPConnection("127.0.0.1", server.server_port, timeout=20)
            connection.request("POST", path, json.dumps(body) if isinstance(body, dict | list) else body, headers)
            http_response = connection.getresponse()
            return http_response.status, json.load(http_response)

        yield send_request
        server.shutdown()


def test_responses_match_pilot_in_evaluator_units_and_reset_clears_history(post, bundle):
    pilot = open_bundle(bundle)
    mission = pilot.start(REQUEST["instr"])
    responses = []
    post("/reset")
    # The second pose is 30 m forward, 5 m to the right, and turned 90 degrees clockwise.
    for proprio, pose in [([0, 0, 0, 0], [0, 0, 0, 0]), ([3000, 500, 200, 90], [30, -5, 2, -np.pi / 2])]:
        responses.append(post("/predict", REQUEST | {"proprio": proprio})[1])
        waypoints, done = pilot.step(mission, FRAME, pose).first(pilot.execute)
        x, y, z, yaw = to_world(waypoints, np.array(pose)).T
        np.testing.assert_allclose(
            responses[-1]["action"], np.column_stack([100 * x, -100 * y, 100 * z, -yaw]), atol=1e-3
        )
        assert responses[-1]["done"] is done
    assert post("/predict", REQUEST)[1] != responses[0]
    assert post("/reset")[0] == 200 and post("/predict", REQUEST)[1] == responses[0]


def run_client(post, request):
    """Send the requests of one episode as the evaluator does, and yield each response."""
    yield post("/reset", {"session": request.get("session", "")})
    pose = [0, 0, 0, 0]
    for _ in range(4):
        status, response = post("/predict", request | {"proprio": pose})
        assert status == 200, response
        yield response
        *position, yaw = response["action"][-1]
        pose = [*position, float(np.degrees(yaw))]


@pytest.mark.parametrize("delay", [0, 2])
@pytest.mark.parametrize(
    "difference",
    [{"instr": "Fly to the blue globe."}, {"image": encode_image(Image.new("RGB", (99, 99)))}, {"session": "b"}],
)
def test_interleaved_clients_get_same_responses_as_sequential_clients(post, difference, delay):
    requests = [REQUEST, REQUEST | difference]
    expected = [list(run_client(post, request)) for request in requests]
    first, second = (run_client(post, request) for request in requests)
    responses = [list(itertools.islice(first, delay)), []]
    for pair in itertools.zip_longest(first, second):
        for client_responses, response in zip(responses, pair, strict=True):
            client_responses += [response] if response else []
    assert responses == expected


def test_request_for_evicted_mission_is_rejected(post):
    post("/predict", REQUEST | {"session": "oldest"})
    for index in range(16):
        post("/predict", REQUEST | {"session": str(index)})
    status, response = post("/predict", REQUEST | {"session": "oldest", "proprio": [900, 0, 0, 0]})
    assert status == 400 and "expired" in response["error"]


@pytest.mark.parametrize(
    ("body", "headers", "status", "message"),
    [
        (b"\x80\x04K\x01.", {}, 400, "decode"),
        ([], {}, 400, "JSON object"),
        (REQUEST | {"proprio": [0, 0, float("nan"), 0]}, {}, 400, "four finite"),
        (REQUEST | {"image": "abc"}, {}, 400, "base64"),
        (REQUEST | {"image": encode_image(Image.new("L", (9, 9)), "TIFF")}, {}, 400, "cannot be read as an image"),
        (REQUEST | {"image": encode_image(Image.new("1", (5000, 5000)))}, {}, 400, "expected at most 16,777,216"),
        (REQUEST | {"instr": " "}, {}, 400, "empty"),
        (None, {"Content-Length": str(MAX_BODY_BYTES + 1)}, 413, "limit"),
        (None, {"Origin": "null"}, 403, "web pages"),
        (None, {"Host": "elsewhere.invalid"}, 403, "host names"),
    ],
    ids=range(10),
)
def test_invalid_request_gets_error_and_server_keeps_running(post, body, headers, status, message):
    actual_status, response = post("/predict", body, **headers)
    assert actual_status == status and message in response["error"]
    assert post("/predict", REQUEST)[0] == 200
