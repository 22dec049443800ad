version: v1
lint:
  use:
    - STANDARD
    - COMMENTS
  except:
    # The public service is sluice.v1.Queue.
    - SERVICE_SUFFIX
  ignore_only:
    # Services of unlike versions refuse each other, so their protocol needs no version of its own.
    PACKAGE_VERSION_SUFFIX:
      - sluice/internal
    # Google's API guidelines have a Get method return the resource itself.
    RPC_RESPONSE_STANDARD_NAME:
      - sluice/v1/queue.proto
    RPC_REQUEST_RESPONSE_UNIQUE:
      - sluice/v1/queue.proto
breaking:
  use:
    - FILE
