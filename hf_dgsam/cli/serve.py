import importlib.util
from argparse import Namespace

from ..errors import UsageError, require
from ..tasks import find_task
from .printing import quiet_libraries

THREADS = 8


def run(arguments: Namespace) -> None:
    missing = [each for each in ("flask", "waitress") if importlib.util.find_spec(each) is None]
    require(not missing, f"serve needs {' and '.join(missing)}. Run: pip install 'hf_dgsam[serve]'")
    require(
        0 <= arguments.port < 2**16 and 0 < arguments.max_mib < 2**20, "port must be 0 to 65535, and max_mib above 0."
    )
    import waitress

    from ..serving.server import create_app, is_loopback

    quiet_libraries()
    if arguments.task:
        find_task(arguments.task)
    host, max_bytes = arguments.host, round(arguments.max_mib * 2**20)
    app = create_app(arguments.model_name_or_path, max_bytes, arguments.coverage, is_loopback(host))
    try:  # waitress stores a whole body first, so it refuses the far too large ones itself
        server = waitress.create_server(
            app, host=host, port=arguments.port, threads=THREADS, max_request_body_size=4 * max_bytes
        )
    except (OSError, ValueError) as error:
        raise UsageError(f"Cannot listen on {host}, port {arguments.port}: {error}. Choose another.") from error
    port = getattr(server, "effective_port", arguments.port)
    print(f"Serving on http://{f'[{host}]' if ':' in host else host}:{port}. Ctrl+C stops it.", flush=True)
    server.run()
