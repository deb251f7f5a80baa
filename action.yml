name: Set up roced
description: Gives a job an RDMA device with no kernel module, and puts rocectl on its PATH
inputs:
  interface:
    description: The interface whose device later steps see. With "none" they see no device, and use rocectl lab.
    default: eth0
  name:
    description: The device's name
    default: rxe0
runs:
  using: composite
  steps:
    - run: '"$GITHUB_ACTION_PATH/scripts/action"'
      shell: bash
      env:
        INPUT_INTERFACE: ${{ inputs.interface }}
        INPUT_NAME: ${{ inputs.name }}
