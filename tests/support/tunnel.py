"""A proxy for HTTPS_PROXY that reaches one address only. Usage: tunnel.py LISTEN_ON TARGET"""

import asyncio
import sys


async def pump(reader, writer):
    try:
        while data := await reader.read(2**16):
            writer.write(data)
            await writer.drain()
    except ConnectionError:
        pass
    writer.close()


async def tunnel(reader, writer):
    method, target, _ = (await reader.readuntil(b"\r\n\r\n")).decode().split(maxsplit=2)
    print(method, target, flush=True)
    if (method, target) != ("CONNECT", sys.argv[2]):
        writer.close()
        return
    from_target, to_target = await asyncio.open_connection(*target.split(":"))
    writer.write(b"HTTP/1.1 200 OK\r\n\r\n")
    await asyncio.gather(pump(reader, to_target), pump(from_target, writer))


async def main():
    await (await asyncio.start_server(tunnel, *sys.argv[1].split(":"))).serve_forever()


asyncio.run(main())
