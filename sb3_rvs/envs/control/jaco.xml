<!-- The scene to which the arm is attached. Its physics options equal those of dm_control's manipulation tasks. -->
<mujoco model="Jaco reach">
  <compiler angle="radian" boundmass="1e-5" boundinertia="1e-11"/>
  <option timestep="0.002" cone="elliptic" noslip_iterations="5" noslip_tolerance="0">
    <flag nativeccd="disable"/>
  </option>
  <statistic extent="1" center="0 0 0.2"/>
  <visual>
    <headlight ambient="0.4 0.4 0.4" diffuse="0.4 0.4 0.4"/>
  </visual>
  <asset>
    <!-- The arm's sites refer to this material, and attach() does not prefix that reference. -->
    <material name="reference_site"/>
  </asset>

  <worldbody>
    <light pos="0 0 2" diffuse="0.4 0.4 0.4"/>
    <camera name="front" pos="0 -0.9 0.8" xyaxes="1 0 0 0 0.5 0.87"/>
    <geom name="floor" type="plane" size="0 0 1" rgba="0.6 0.68 0.78 1"
          friction="0.4" solref="0.002 1" solimp="0.95 0.99 0.001"/>
    <site name="target" size="0.05" rgba="0.85 0.2 0.2 0.6"/>
    <site name="mount" pos="0 0.4 0"/>
  </worldbody>
</mujoco>
