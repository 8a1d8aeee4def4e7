# edge-asd reads this file only when given --config FILE or EDGE_ASD_CONFIG.
# Every key is optional. To set one, remove the "# " in front of it. The value shown
# is the default, unless it is marked as an example. Relative paths start at this file's directory.

state_dir: state                  # banks, history and evidence
# box: line-3                     # example. This computer in MQTT topics; by default its host name
# model: models/pump              # example. A directory from edge-asd-export; by default the embedded model
# backend: auto                   # auto, cpu, cuda or tensorrt

machines:                         # one item for each machine
  - id: machine                   # its name in topics and commands, without / + or #
    # display_name: Feed pump 1   # example. Shown in payloads, status, the report and Home Assistant
    # location: Hall B, bay 3     # example. Likewise
    # device: "hw:CARD=USB"       # example. A name from `edge-asd devices`; by default the default card
    close_channel: 0              # the card's channel for the microphone at the machine, counted from 0
    # far_channel: 1              # example. The microphone for the ambient noise; omit it if there is none
    # running:                    # example. Take "running" from the PLC, and not only from the audio
    #   topic: plc/pump-1/running # example
    #   field: value              # example. The key of the value, if the payload is JSON
    #   expires_s: 300            # an older value counts as unknown
    # alarm:                      # example. Any key of the alarm section, for this machine only
    #   shadow: true              # example

alarm:
  # false_alarms_per_week: 1      # the budget that sets the threshold; higher is more sensitive
  # warning_score: 0.8            # a warning is an event, but not an alarm. Alarms start at 1
  # on_delay_s: 15                # how long the score must stay high; under 14, one transient can alarm
  # off_delay_s: 30               # how long it must stay low to clear
  # start_grace_s: 30             # audio that is ignored after the machine starts
  # stop_hold_s: 300              # how long an alarm stays active while the machine is stopped
  # shadow: false                 # true records events without raising alarms, for a trial period

mqtt:
  # host: localhost               # example. Without a host nothing is published
  # port: 8883                    # example. By default 1883, or 8883 with TLS; with WebSockets 80 or 443
  # protocol: 5                   # 5 or 3.1.1
  # transport: tcp                # tcp or websockets
  # websocket_path: /mqtt         # the URL path, with WebSockets
  # topic_prefix: edge-asd        # the topic levels before the box id, such as plant/hall-2/audio
  # client_id: line-3             # example. By default edge-asd-json-<box>
  # keepalive_s: 10               # a dead connection is detected after about twice this
  # username: edge-asd            # example
  # password_file: mqtt-password  # example. By default the systemd credential mqtt-password
  # tls: true                     # example. By default on with a TLS port, ca_file, cert_file or alpn
  # tls_verify: true              # false accepts any broker's certificate
  # alpn: x-amzn-mqtt-ca          # example. The TLS protocol name, here for AWS IoT Core on port 443
  # ca_file: plant-ca.pem         # example. By default the system's CA certificates
  # cert_file: box.pem            # example. A client certificate
  # key_file: box.key             # example. Its key; by default the systemd credential mqtt-key
  # allow_commands: []            # any of acknowledge, shelve, test_alarm, mark, undo and resolve
  # score_interval_s: 1           # seconds between score messages
  # home_assistant: false         # true publishes Home Assistant discovery
  # sparkplug:                    # example. Sparkplug B beside plain JSON; `sparkplug: true` for its defaults
  #   group: edge-asd             # the Sparkplug group id
  #   primary_host: scada         # example. Buffer data until this host is online

storage:
  # history_days: 400             # scores are downsampled with age, and deleted after this
  # evidence: true                # save a clip of each event. Clips can contain speech
  # evidence_before_s: 30
  # evidence_after_s: 10
  # evidence_event_s: 600
  # evidence_max_mb: 500          # for all machines; the oldest clips are deleted first
  # evidence_max_days: 30
  # reference_max_mb: 8000        # calibration audio, for each machine

metrics:
  # port: 9464                    # example. Prometheus metrics are off without a port
  # host: 127.0.0.1               # the endpoint has no authentication

web:                              # the console is off until `edge-asd users add` creates a user
  # host: 127.0.0.1               # 0.0.0.0 for other computers too, with TLS
  # port: 8780
  # url: https://box.example:8780 # example. Its address for browsers, to which events link
  # cert_file: console.pem        # example. By default a self-signed certificate
  # key_file: console.key         # example. Its key; by default the systemd credential web-key

scoring:                          # by default the model's settings. A change refits the banks
  # method: beam                  # example. multi_view, beam, adabeam, freq_ap or global_ap
  # pooling: rdp                  # example. mean, max or rdp, for beam, freq_ap and global_ap
  # rdp_gamma: 8                  # example. 0 is the mean; higher weights outlying frames more
  # rescaling: varmin             # example. none, varmin or smote
  # max_entries: 600              # maximum number of windows in a bank
